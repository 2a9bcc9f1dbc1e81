"""What the commands do with checked configs: train one, sweep over several, or use a checkpoint."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from simulator.aggregation.privacy import Gaussian
from simulator.choices import LIVE, import_from
from simulator.cli import detect as detecting
from simulator.cli.launchers import Launcher
from simulator.config import saved
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config, to_dict
from simulator.errors import ConfigError, Interrupted, RunError, warn
from simulator.job import data as fitting
from simulator.job.job import Job
from simulator.job.loop import probe_checkpoint, run_rounds, score_checkpoint
from simulator.job.prepare import prepare
from simulator.job.resume import PreviousRun, find_previous, is_done
from simulator.reports.counts import Counts
from simulator.reports.run_page import write_page
from simulator.reports.split import show_split
from simulator.runs import checkpoints, folder
from simulator.runs.progress import say
from simulator.runs.summary import RunFolder
from simulator.runtime.spawn import Work


def train(launcher: Launcher, config: Config, prepared: Callable[[Job], None] = lambda _: None) -> Path:
    """Run one job, record how it ended, and give its folder. `prepared` gets the job before it starts."""
    with contextlib.ExitStack() as locks:

        def look_back() -> PreviousRun | None:
            if config.resume and config.folder and folder.holds_run(config.folder):
                locks.enter_context(folder.locked(config.folder))
            return find_previous(config, with_new_defaults)

        previous = launcher.once(look_back)
        job, size = launcher.prepare(config, lambda config: prepare(config, previous))
        job.check_ranks(size)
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
            result = launcher.submit(size, run_rounds, (job, run.path))
            del job  # The ranks have their own, and the data may be large.
            metrics = result()
        except RunError as error:
            launcher.record(error, run)
            raise
        launcher.once(lambda: run.finish(metrics), interruptible=False)
    return run.path


def sweep(launcher: Launcher, jobs: dict[str, Config]) -> int:
    """Check every job, then run those that are not done. Returns the exit status."""
    typed = next(iter(jobs.values())).folder

    def check_all() -> tuple[Path, set[str]]:
        done = set()
        for name, config in jobs.items():
            try:
                previous = (
                    None
                    if typed is None
                    else find_previous(replace(config, run_dir=str(typed / name)), with_new_defaults)
                )
                job = prepare(config, previous)
            except ConfigError as error:
                raise ConfigError(f"job {name}: {error}") from None
            if previous and is_done(job.config, previous, with_new_defaults):
                done.add(name)
        others = (
            [each.name for each in sorted(typed.glob("*")) if each.name not in jobs and folder.holds_run(each)]
            if typed
            else []
        )
        if others and len(done) < len(jobs):
            warn(
                f"warning: {typed} also holds {others[0]}, which is no job of this sweep. "
                "A job is known by its swept keys, in the order typed"
            )
        return typed or folder.new_folder("sweep"), done

    root, done = launcher.once(check_all)
    failed = []
    for number, (name, config) in enumerate(jobs.items(), 1):
        launcher.say(f"job {number} of {len(jobs)}: {name}" + " has finished already" * (name in done))
        if name in done:
            continue
        try:
            train(launcher, replace(config, run_dir=str(root / name)))
        except Interrupted:
            raise
        except RunError as error:
            launcher.report(error)
            failed.append(f"{error.status}: {name}")
    launcher.say(*failed, f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished; results are in {root}")
    return 1 if failed else 0


def score(launcher: Launcher, config: Config, path: Path, work: Work = score_checkpoint) -> None:
    """Print the scores of a run's latest checkpoint, as JSON."""
    checkpoint = launcher.once(lambda: _latest(path))
    job, size = launcher.prepare(config, lambda config: prepare(config, PreviousRun(path, None, checkpoint, [])))
    if not job.data.held_out and not config.eval.metrics:
        raise ConfigError(f"{path}: its data has no test or validation split to score").by_all()
    if warnings := [note for note in job.notes if note.startswith("warning")]:
        launcher.once(lambda: warn("\n".join(warnings)))
    launcher.say(json.dumps(launcher.submit(size, work, job)(), indent=2))


def probe(launcher: Launcher, config: Config, path: Path) -> None:
    """Print the scores of a linear probe on the backbone of a run's latest checkpoint, as JSON."""
    algorithm = config.algorithm.build()
    if config.task.takes != "classification":
        raise ConfigError(f"{path}: was trained for {config.task.name}, and the probe needs class labels").by_all()
    if algorithm.is_personal or algorithm.architecture(config.model) is not config.model:
        raise ConfigError(f"{path}: algorithm={config.algorithm.name} has no single backbone to probe").by_all()
    if not config.probe.epochs:
        raise ConfigError("probe.epochs=0: must be at least 1 for this command").by_all()
    score(launcher, config, path, probe_checkpoint)


def detect(launcher: Launcher, config: Config, path: Path, pictures: list[Path], out: Path | None) -> None:
    launcher.once(lambda: detecting.detect(config, _latest(path), pictures, out, path))


def show_data(config: Config, out: Path | None) -> None:
    import_from(config.code_dir)
    config, source = fitting.read_source(config, say)
    data, sizes = fitting.split(config, source, say), {name: len(s.y) for name, s in source.splits.items() if len(s.y)}
    show_split(data, sizes, out or config.folder or folder.new_folder("data"))


def _latest(path: Path) -> checkpoints.Checkpoint:
    if (checkpoint := checkpoints.newest_usable(path / folder.CHECKPOINTS, warn)) is None:
        raise ConfigError(f"{path}: has no checkpoint to score")
    return checkpoint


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
    facts |= {"source_hash": job.source_hash, "capture": job.execution.captures}
    if job.config.live:
        marks = {f"{LIVE}model": job.model_hash[:6], f"{LIVE}data": job.source_hash[:6]}
        facts["objects"] = {name: each.described(marks.get(name)) for name, each in job.config.live.items()}
    if isinstance(job.config.privacy, Gaussian):
        facts["noise_multiplier"] = job.config.privacy.accountant.multiplier
    return RunFolder(path, {**facts, "start": start}, functools.partial(write_page, path, Counts.of(job.data)))
