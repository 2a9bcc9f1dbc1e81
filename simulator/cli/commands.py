"""What the commands do with a checked config: train it, show its data, or use a checkpoint."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from simulator.choices import LIVE, import_from
from simulator.cli.launchers import Launcher
from simulator.components.privacy import ClientLevel
from simulator.config import saved
from simulator.config.config import Config, to_dict
from simulator.data.columns import Tree
from simulator.data.sources.conversations import marked
from simulator.errors import ENDINGS, ConfigError, RunError, as_run_error, require, warn
from simulator.job.audit import audit_checkpoint
from simulator.job.compatibility import check_command
from simulator.job.data import read_source, reader_of, split
from simulator.job.identity import keeping_identity
from simulator.job.job import Job
from simulator.job.loop import probe_checkpoint, run_rounds, score_checkpoint, try_early_stop
from simulator.job.prepare import prepare, prepare_scoring
from simulator.job.resume import PreviousRun, find_previous
from simulator.job.reuse import record_of
from simulator.job.secret import choose_secret
from simulator.job.sources import Sources
from simulator.notes import Notes
from simulator.reports.counts import Counts, show_split
from simulator.reports.pictures import beside_originals
from simulator.reports.run_page import write_page
from simulator.runs import checkpoints, folder
from simulator.runs.files import replace_file, writing
from simulator.runs.migrate import REVISION
from simulator.runs.progress import say
from simulator.runs.summary import RunFolder
from simulator.runtime.spawn import Work

ITERATIONS = 2000


def train(
    launcher: Launcher,
    config: Config,
    prepared: Callable[[Job], None] = lambda _: None,
    sources: Sources | None = None,
    repeated: Path | None = None,
) -> Path:
    """Run one job, record how it ended, and give its folder. `prepared` gets the job before it starts.

    `repeated` is the run of which it is a plain repeat.
    """
    with contextlib.ExitStack() as locks, keeping_identity(config):

        def look_back() -> PreviousRun | None:
            if config.resume and config.folder and folder.holds_run(config.folder):
                locks.enter_context(folder.locked(config.folder))
            return find_previous(config)

        previous = launcher.once(look_back)
        job, size = launcher.prepare(config, lambda config: prepare(config, previous, sources))
        job.check_ranks(size)
        secret = launcher.once(functools.partial(choose_secret, job, previous.path if previous else None, repeated))
        if _may_lack_its_metric(job):
            launcher.submit(size, try_early_stop, job)()
        prepared(job)
        run = _describe(
            job, size, config, previous, launcher.once(lambda: previous.path if previous else _claim(config, locks))
        )
        values, done = (
            to_dict(replace(job.config, run_dir=str(run.path))),
            job.checkpoint.round if job.checkpoint else 0,
        )
        launcher.once(lambda: run.begin(values, done), interruptible=False)
        try:
            launcher.once(functools.partial(_record_data, job, run.path), interruptible=False)
            if secret:
                launcher.once(lambda: secret.save(run.path), interruptible=False)
                job = secret.given_to(job)
            result = launcher.submit(size, run_rounds, (job, run.path))
            del job  # The ranks have their own, and the data may be large.
            metrics = result()
        except RunError as error:
            launcher.record(error, run)
            raise
        launcher.once(lambda: run.finish(metrics), interruptible=False)
    return run.path


def attempt(launcher: Launcher, config: Config, sources: Sources | None = None) -> RunError | None:
    """Run one job, and give what has ended it early, if anything."""
    try:
        train(launcher, config, sources=sources)
    except ENDINGS as error:
        return as_run_error(error, 0)
    return None


def score(launcher: Launcher, config: Config, path: Path, work: Work = score_checkpoint) -> None:
    """Print the scores of a run's saved model, as JSON."""
    checkpoint = launcher.once(lambda: latest_checkpoint(path))
    job, size = launcher.prepare(
        config, lambda config: prepare_scoring(config, PreviousRun(path, None, checkpoint, []))
    )
    if not job.data.held_out and not config.eval.metrics:
        raise ConfigError(f"{path}: its data has no test or validation split to score").by_all()
    if lines := [line for line in job.notes if line.endswith("not scored")] + job.notes.warnings:
        launcher.once(lambda: warn("\n".join(lines)))
    launcher.say(json.dumps(launcher.submit(size, work, job)(), indent=2))


def probe(launcher: Launcher, config: Config, path: Path) -> None:
    """Print the scores of a linear probe on the backbone of a run's latest checkpoint, as JSON."""
    if config.task.takes != "classification":
        raise ConfigError(f"{path}: was trained for {config.task.name}, and the probe needs class labels").by_all()
    check_command("probe", config, path)
    if not config.probe.epochs:
        raise ConfigError("probe.epochs=0: must be at least 1 for this command").by_all()
    score(launcher, config, path, probe_checkpoint)


def audit(
    launcher: Launcher, config: Config, path: Path, client: str | None, iterations: int | None, out: Path | None
) -> None:
    """Print what the attacks find, as JSON, and save it with the recovered pictures."""
    require(launcher.spawns, "audit", "torchrun", "run as one process, with fedstack audit")
    require(iterations is None or iterations >= 1, "--iterations", iterations, "1 or more")
    run, out = PreviousRun(path, None, latest_checkpoint(path), []), out or path / folder.AUDIT
    job, size = launcher.prepare(replace(config, nprocs=1), lambda config: prepare(config, run))
    findings, pictures = launcher.submit(size, audit_checkpoint, (job, client, iterations or ITERATIONS))()
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    if pictures is not None:
        replace_file(file := out / "inversion.png", beside_originals(*pictures))
        findings["inversion"]["picture"] = str(file)
    replace_file(out / "audit.json", text := json.dumps(findings, indent=2) + "\n")
    launcher.say(text.rstrip())


def show_data(config: Config, out: Path | None) -> None:
    import_from(config.code_dir)
    notes = Notes()
    try:
        config, source = read_source(config, notes)
        data, sizes = split(config, source, notes), {name: len(s.y) for name, s in source.splits.items() if len(s.y)}
    finally:
        for line in notes:
            say(line)
    if (tokenizer := getattr(reader_of(config), "tokenizer", None)) and "template" in data.encoding:
        ((x,), (y,)) = (own[data.rows[:1]] for own in (data.x, data.target) if isinstance(own, Tree))
        say(f"a training sample, with its scored tokens in [[ ]]:\n{marked(tokenizer, x, y)}\n")
    if config.partition.label_noise or config.partition.unlabelled or config.attack.name != "none":
        say("these are the true labels and the data's own clients: label noise, missing labels and attacks come later")
    show_split(data, sizes, out or config.folder or folder.new_folder("data"))


def latest_checkpoint(path: Path) -> checkpoints.Checkpoint:
    """That of the run's saved model, which under early stopping is not the last."""
    if (checkpoint := checkpoints.of_saved_model(path / folder.CHECKPOINTS, warn)) is None:
        raise ConfigError(f"{path}: has no checkpoint to score")
    return checkpoint


def _may_lack_its_metric(job: Job) -> bool:
    """A task and an algorithm name their metrics only as they run, so any but the usual ones must be tried."""
    config = job.config
    usual = None, "train/loss", *(f"val/{name}" for name in ("loss", config.task.headline, *config.eval.pooled))
    return config.early_stop.metric not in usual and config.rounds > 0 and job.checkpoint is None


def _record_data(job: Job, path: Path) -> None:
    if job.checkpoint is None or not (path / folder.TRAINED).exists():
        record_of(job.config, job.data, job.population.trained_before).save(path)


def _claim(config: Config, locks: contextlib.ExitStack) -> Path:
    """A free folder for a new run, locked until `locks` closes."""
    path = config.folder or folder.new_folder(config.algorithm.name)
    locks.enter_context(folder.locked(path))
    folder.check_free(path)
    return path


def _describe(job: Job, size: int, typed: Config, previous: PreviousRun | None, path: Path) -> RunFolder:
    start = (folder.start_of(path) if previous else {}) or folder.start_here(path, saved.left_open(to_dict(typed)))
    facts: dict[str, object] = {"engine": job.config.engine, "pack_size": job.config.pack_size, "world_size": size}
    facts |= {"device": job.devices.kind, "split_hash": job.data.split_hash, "labels": job.data.class_names}
    facts |= {"source_hash": job.population.source_hash, "capture": job.execution.captures}
    facts |= {"kernels": job.execution.uses_kernels}
    facts |= {"task": job.config.task.name, "label": job.config.label, "note": job.config.note}
    facts |= {"revision": job.checkpoint.revision if job.checkpoint else REVISION, **job.made_by.record()}
    if job.config.live:
        marks = {f"{LIVE}model": job.model.hash[:6], f"{LIVE}data": job.population.source_hash[:6]}
        # A callback's attributes may be keys to a service, and it has no part in the result.
        marks |= {name: "..." for name in job.config.live if name.startswith(f"{LIVE}callback")}
        facts["objects"] = {name: each.described(marks.get(name)) for name, each in job.config.live.items()}
        if isinstance(getattr(job.config.live.get(f"{LIVE}model"), "value", None), nn.Module):
            first = folder.summary_of(path).get("first_weights") if job.checkpoint else None
            facts["first_weights"] = first or hashlib.sha256(job.model.tensors.data).hexdigest()[:8]
    if isinstance(job.config.privacy, ClientLevel):
        facts["noise_multiplier"] = job.config.privacy.multiplier
    return RunFolder(path, {**facts, "start": start}, functools.partial(write_page, path, Counts.of(job.data)))
