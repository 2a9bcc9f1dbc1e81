"""Whether a config may continue a run, and from where."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simulator.config.config import Config, differences, place, to_dict
from simulator.config.keys import FREE_ON_RESUME, PATHS, WARNED_ON_RESUME
from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.runs import checkpoints, folder
from simulator.runs.checkpoints import Checkpoint, Lost
from simulator.tasks.implied import implied_task


@dataclass(frozen=True)
class PreviousRun:
    """A run that has been started before."""

    path: Path
    config: dict[str, Any] | None
    """The training to go on with. None if the run is only scored, or was killed before it had saved its config."""
    checkpoint: Checkpoint | None
    notes: list[str]


def find_previous(config: Config, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> PreviousRun | None:
    """The run that `config` continues, or None to start one. `upgrade` adds the keys that a saved config lacks."""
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
        previous = PreviousRun(path, upgrade(checkpoint.manifest["config"]), checkpoint, notes)
        best = checkpoint.manifest.get("standing", {}).get("best", {}).get("round", checkpoint.round)
        if best < checkpoint.round and folder.lacks_model(path) and _asks_no_more(config, previous, upgrade):
            raise Lost(f"resume: {path / folder.MODEL} is gone, and no checkpoint has the best round, {best}")
        return previous
    if folder.has_finished(path):
        raise Lost(f"resume: {path} holds a finished run, but its checkpoints are gone")
    if config.resume is True:
        raise ConfigError(f"resume=true: {path} has no checkpoint yet. resume=auto would start it again")
    saved = folder.saved_config(path)
    return PreviousRun(
        path, saved and upgrade(saved), None, ["there is no checkpoint yet, so the run starts from round 1"]
    )


def is_done(config: Config, previous: PreviousRun, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
    """Whether a run that `config` may continue has all its results, so that resuming would add nothing."""
    has_results = (previous.path / folder.REPORT).exists() and not folder.lacks_model(previous.path)
    summary = folder.summary_of(previous.path)
    is_named_alike = (summary.get("label"), summary.get("note")) == (config.label, config.note)
    return has_results and is_named_alike and _asks_no_more(config, previous, upgrade)


def _asks_no_more(config: Config, previous: PreviousRun, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
    saved = folder.saved_config(previous.path)
    if not saved or folder.summary_of(previous.path).get("status") not in folder.FINISHED:
        return False
    now, saved = to_dict(config), upgrade(saved)
    return all(now[key] == saved[key] for key in ("rounds", "eval", "probe", "early_stop"))


def inherit(config: Config, device: str, previous: PreviousRun) -> Config:
    """Keep what the first start decided, wherever `config` leaves it open."""
    if previous.config is None:
        return config
    saved, schedule = previous.config, config.schedule
    config = replace(config, task=replace(implied_task(config.task, saved["task"]["name"]), is_implied=False))
    if schedule.rounds is None:
        config = replace(config, schedule=replace(schedule, rounds=saved["schedule"]["rounds"]))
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
    changes = {key: f"{key} was {old}, now {new}" for key, old, new in differences(saved, now, FREE_ON_RESUME)}
    if refused := [text for key, text in changes.items() if key not in WARNED_ON_RESUME]:
        raise ConfigError(
            f"can't resume {previous.path} with other training: {'; '.join(refused)}. Start a new run for that"
        )
    if previous.checkpoint and (was := previous.checkpoint.manifest["device"]) != device:
        changes["device"] = f"device was {was}, now {device}"
    for text in changes.values():
        notes.warn(f"{text}, so the result will differ by rounding from a run left alone")


def continued_code(hashes: dict[str, str], previous: PreviousRun | None, notes: Notes) -> dict[str, str]:
    """The hashes to record, with the earlier ones of edited code. An edit is only warned of: it may be a mend."""
    if previous is None or previous.checkpoint is None:
        return hashes
    saved, recorded = previous.checkpoint.manifest.get("code", {}), {}
    for name, now in hashes.items():
        recorded[name] = saved.get(name, now)
        if not recorded[name].endswith(now):
            notes.warn(f"the code of {name} has changed since {previous.path} was trained")
            recorded[name] += f"+{now}"
    return recorded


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


def check_same_data(fingerprint: dict[str, Any], previous: PreviousRun, notes: Notes) -> None:
    """Refuse to train on other data. Scoring it only gets a warning, if its classes and columns are the same."""
    assert previous.checkpoint is not None
    saved = previous.checkpoint.manifest["data"]
    changes = {key: f"{key} was {old}, now {new}" for key, old, new in differences(saved, fingerprint)}
    text = f"the data has changed since {previous.path} was trained: {'; '.join(changes.values())}"
    if changes and (
        previous.config is not None or changes.keys() & {"hash of the class names", "hash of the encoding"}
    ):
        raise ConfigError(text)
    if changes:
        notes.warn(text)
