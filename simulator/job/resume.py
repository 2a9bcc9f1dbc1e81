"""Whether a config may continue a run, and from where."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from simulator.choices import LIVE, Custom
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config, differences, place, to_dict
from simulator.config.keys import FREE_ON_RESUME, PATHS, WARNED_ON_RESUME
from simulator.data.columns import Tree
from simulator.data.federated import FederatedData
from simulator.data.partitions.partition import Auto
from simulator.engine.schedules import Cosine
from simulator.errors import ConfigError
from simulator.job.identity import Identity
from simulator.models.modes import held_layers
from simulator.notes import Notes
from simulator.runs import checkpoints, folder
from simulator.runs.checkpoints import Checkpoint, Lost
from simulator.runs.faults import fault_of
from simulator.runs.trained import Trained
from simulator.tasks.implied import implied_task


class Stale(ConfigError):
    """A run was made by other code, objects or data than there are now. A sweep runs such a job again."""

    def __init__(self, path: Path, reason: str, advice: str) -> None:
        super().__init__(f"{path}: {reason}. {advice}")
        self._parts, self.reason = (path, reason, advice), reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Stale, self._parts, vars(self)


@dataclass(frozen=True)
class PreviousRun:
    """A run that has been started before."""

    path: Path
    config: dict[str, Any] | None
    """The training to go on with. None if the run is only scored, or was killed before it had saved its config."""
    checkpoint: Checkpoint | None
    notes: list[str]
    trained: Trained | None = None
    """What it was trained on, if it is to be scored on other data."""

    @property
    def record(self) -> dict[str, Any]:
        """What says how its results were made. It is empty if there are none."""
        if self.checkpoint:
            return self.checkpoint.manifest
        return folder.summary_of(self.path) if folder.has_finished(self.path) else {}


def find_previous(config: Config) -> PreviousRun | None:
    """The run that `config` continues, or None to start one."""
    path = config.folder
    if path is None:
        return None
    if not config.resume or not folder.holds_run(path):
        if config.resume is True:
            raise folder.no_run(path)
        if config.resume and path.is_dir() and (inner := next(filter(folder.holds_run, sorted(path.iterdir())), None)):
            raise ConfigError(f"resume: {path} holds runs, such as {inner.name}. Name one, or repeat the sweep with -m")
        folder.check_free(path)
        return None
    notes = Notes()
    checkpoint = checkpoints.newest_usable(path / folder.CHECKPOINTS, notes.append)
    if checkpoint is not None:
        if fault := folder.config_fault(path):
            notes.warn(f"{fault}, so the checkpoint's config is used")
        if config.rounds < checkpoint.round:
            raise ConfigError(f"rounds={config.rounds}: {path} has already done {checkpoint.round}")
        notes.info(f"resuming after round {checkpoint.round}")
        previous = PreviousRun(path, with_new_defaults(checkpoint.manifest["config"]), checkpoint, notes)
        best = checkpoint.saved_round
        if best < checkpoint.round and folder.lacks_model(path) and _asks_no_more(config, previous):
            raise Lost(
                f"resume: {path / folder.MODEL} is gone, which was that of the best round, {best}. "
                f"To make it again: fedstack repeat {path}"
            )
        return previous
    if folder.has_finished(path):
        raise Lost(f"resume: {path} holds a finished run, but its checkpoints are gone")
    if config.resume is True:
        raise ConfigError(f"resume=true: {path} has no checkpoint yet. resume=auto would start it again")
    saved = folder.saved_config(path)
    return PreviousRun(
        path, saved and with_new_defaults(saved), None, ["there is no checkpoint yet, so the run starts from round 1"]
    )


def is_done(config: Config, previous: PreviousRun) -> bool:
    """Whether a run that `config` may continue has all its results, so that resuming would add nothing."""
    has_results = (previous.path / folder.REPORT).exists() and not folder.lacks_model(previous.path)
    summary = folder.summary_of(previous.path)
    is_named_alike = (summary.get("label"), summary.get("note")) == (config.label, config.note)
    return has_results and is_named_alike and _asks_no_more(config, previous)


def _asks_no_more(config: Config, previous: PreviousRun) -> bool:
    saved = folder.saved_config(previous.path)
    if not saved or folder.summary_of(previous.path).get("status") not in folder.FINISHED:
        return False
    now, saved = to_dict(config), with_new_defaults(saved)
    return all(now[key] == saved[key] for key in ("rounds", "eval", "probe", "early_stop"))


def inherit(config: Config, device: str, previous: PreviousRun) -> Config:
    """Keep what the first start decided, wherever `config` leaves it open."""
    if previous.config is None:
        return config
    saved, schedule = previous.config, config.schedule
    config = replace(config, task=replace(implied_task(config.task, saved["task"]["name"]), is_implied=False))
    if schedule.rounds is None:
        config = replace(config, schedule=replace(schedule, rounds=saved["schedule"]["rounds"]))
    if isinstance(config.partition, Auto):
        config = replace(
            config,
            partition=config.partition.chosen(
                saved["partition"]["name"] == "natural", config.algorithm.build().usual_clients
            ),
        )
    if config.system.partial_work == "auto":
        config = replace(config, system=replace(config.system, partial_work=saved["system"]["partial_work"]))
    # The engine was chosen for a device, a precision and an optimiser, and another of them may not allow it.
    moved = previous.checkpoint is not None and previous.checkpoint.manifest["device"] != device
    if moved or saved["precision"] != to_dict(config.precision) or saved["local"]["fused"] != config.local.fused:
        left_open = folder.start_of(previous.path).get("automatic", [])
        reopened: dict[str, Any] = {
            key: "auto" for key in ("engine", "pack_size") if key in left_open and getattr(config, key) == saved[key]
        }
        return replace(config, **reopened)
    return replace(
        config,
        engine=saved["engine"] if config.engine == "auto" else config.engine,
        pack_size=saved["pack_size"] if config.pack_size == "auto" else config.pack_size,
    )


def check_same_training(config: Config, device: str, previous: PreviousRun, notes: Notes) -> None:
    """Refuse a change to what is trained, and warn of each change that only affects rounding."""
    if previous.config is None:
        return
    saved, now = previous.config, to_dict(config)
    if saved["schedule"]["rounds"] is None:  # It was started with rounds=0.
        now["schedule"]["rounds"] = None
    for key in PATHS:
        (before, last), (after, _) = place(saved, key), place(now, key)
        first, typed = (Path(section.get(last) or "").expanduser() for section in (before, after))
        if before.get(last) and after.get(last) and (folder.origin(previous.path) / first).resolve() == typed.resolve():
            after[last] = before[last]
    free = FREE_ON_RESUME
    if metric := config.early_stop.metric:  # Which rounds are scored, and how, then decides which model is saved.
        free = free - {"eval"} | {"eval.metrics", *([] if metric.startswith("personal/") else ["eval.finetune"])}
    if not (saved["data"].get("positive") or saved["eval"].get("metrics")):  # No score so far depends on it.
        free = free | {"data.positive"}
    changes = {key: f"{key} was {old}, now {new}" for key, old, new in differences(saved, now, free)}
    if refused := [text for key, text in changes.items() if key not in WARNED_ON_RESUME]:
        raise ConfigError(
            f"can't resume {previous.path} with other training: {'; '.join(refused)}. Start a new run for that"
        )
    if not config.accept_changes:
        _check_schedule(config, saved, previous.path)
        _check_state_is_saved(config, saved, previous)
    if previous.checkpoint and (was := previous.checkpoint.manifest["device"]) != device:
        changes["device"] = f"device was {was}, now {device}"
    for text in changes.values():
        notes.warn(f"{text}, so the result will differ by rounding from a run left alone")


def _check_schedule(config: Config, saved: dict[str, Any], path: Path) -> None:
    schedule, end = config.schedule, saved["schedule"]["rounds"]
    if isinstance(schedule, Cosine) and end and saved["rounds"] <= end < config.rounds:
        raise ConfigError(
            f"rounds={config.rounds}: the cosine schedule of {path} ends at round {end}, so later rounds would have a "
            f"learning rate of {schedule.floor:g}. To stretch it, start anew: fedstack repeat {path} "
            f"rounds={config.rounds} schedule.rounds={config.rounds}. To go on at that rate, add accept_changes=true"
        )


def _check_state_is_saved(config: Config, saved: dict[str, Any], previous: PreviousRun) -> None:
    is_over = config.rounds == saved["rounds"] and folder.summary_of(previous.path).get("status") in folder.FINISHED
    if (unsaved := previous.record.get("unsaved")) and not is_over:
        raise ConfigError(
            f"can't resume {previous.path}: the {unsaved[0]} changed from round to round, and no checkpoint has it. "
            "Keep it in the state that they have, and start anew. If no result depends on it, add accept_changes=true"
        )


def continued_identity(config: Config, previous: PreviousRun | None, notes: Notes) -> Identity:
    """The identity to record. Raises Stale unless it is that of the run which goes on or is scored."""
    now = Identity.of(config)
    if previous is None or not (record := previous.record):
        return now
    summary, saved = folder.summary_of(previous.path), Identity.read(record)
    if (
        previous.config is None
    ):  # It is only scored, so the files that it began from don't matter, unless for a reference.
        past = {*PATHS} - {"init_weights" if config.task.has_reference else ""}
        saved = replace(saved, code={name: own for name, own in saved.code.items() if name not in past})
    elif (fault := fault_of(previous.path, previous.config, summary)) and fault.is_certain:
        raise trained_wrongly(previous, fault.what)
    changes = now.changes_since(saved)
    # Of an object, release 0.1 kept only a description.
    for name, was in summary.get("objects", {}).items() if not saved.states else ():
        if name in now.states and name != f"{LIVE}model" and (new := (config.live or {})[name].described(None)) != was:
            changes.append(f"{name.removeprefix(LIVE)} was {was}, now {new}")
    _refuse_unless_accepted(changes, config, previous, notes)
    if isinstance(getattr((config.live or {}).get(f"{LIVE}model"), "value", None), nn.Module):
        notes.info("the weights are the checkpoint's, and not those of the module that was given")
    return now.after(saved)


def check_same_model(config: Config, module: nn.Module, layers: str, previous: PreviousRun, notes: Notes) -> None:
    """The same code may build other `layers`, as from a file that it reads. And the first runs have no hash of code."""
    if previous.checkpoint is None:
        return
    saved = previous.checkpoint.manifest
    if isinstance(config.model, Custom) and saved["config"]["model"] == to_dict(config.model):
        changes = [] if layers == saved["model"] else ["the model's layers have changed"]
        _refuse_unless_accepted(changes, config, previous, notes)
    if previous.config and previous.checkpoint.is_old and (held := held_layers(module)):
        raise trained_wrongly(previous, f"the frozen layer {held[0]} was taken out of evaluation mode")


def trained_wrongly(previous: PreviousRun, why: str) -> Stale:
    advice = f"It can be scored and reported, but not go on. Start it anew: fedstack repeat {previous.path}"
    return Stale(previous.path, f"an earlier release trained it wrongly, since {why}", advice)


def _refuse_unless_accepted(changes: list[str], config: Config, previous: PreviousRun, notes: Notes) -> None:
    if not changes:
        return
    reason = f"{'; '.join(changes)} since it was trained"
    if not config.accept_changes:
        verb = "score it" if previous.config is None else "go on"
        advice = f"Undo that, or start a new run. To {verb} all the same, add accept_changes=true"
        raise Stale(previous.path, reason, advice)
    notes.info(f"accepted: {reason}")


@contextlib.contextmanager
def hinting_at_moves(config: Config, is_saved: bool = True) -> Iterator[None]:
    """If the block misses a file that a saved config names, say how to point at its new place."""
    try:
        yield
    except ConfigError as error:
        for key in ("data.path", "system.trace") if is_saved else ():
            section, last = place(to_dict(config), key)
            if (given := section.get(last)) and given in str(error) and not Path(given).expanduser().exists():
                error.args = (f"{str(error).rstrip('.')}. If the run or its data has moved, add {key}=NEW_PLACE",)
        raise


def check_same_data(fingerprint: dict[str, Any], data: FederatedData, previous: PreviousRun, notes: Notes) -> None:
    """Refuse other data, unless it has been read as such for scoring."""
    assert previous.checkpoint is not None
    saved = previous.checkpoint.manifest["data"]
    if isinstance(data.x, Tree) and saved["sample shape"]:
        fingerprint = fingerprint | data.fingerprint_as_packed_rows()
        saved = saved | {key: None for key, value in fingerprint.items() if value is None}
    changes = [f"{key} was {old}, now {new}" for key, old, new in differences(saved, fingerprint) if old is not None]
    if changes and previous.trained is None:
        reason = f"the data has changed since it was trained: {'; '.join(changes)}"
        raise Stale(previous.path, reason, "Start a new run for that")
