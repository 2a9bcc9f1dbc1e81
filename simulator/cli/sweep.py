"""A sweep: check all its jobs, then run them."""

from dataclasses import replace
from pathlib import Path

from simulator.cli.commands import train
from simulator.cli.launchers import Launcher
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config
from simulator.errors import ConfigError, Interrupted, RunError, warn
from simulator.job.prepare import prepare
from simulator.job.resume import PreviousRun, find_previous, is_done
from simulator.notes import WARNING
from simulator.runs import folder
from simulator.runs.checkpoints import Lost
from simulator.runs.summary import warnings_of


def run_sweep(launcher: Launcher, jobs: dict[str, Config]) -> int:
    """Check every job, then run those that are not done. Returns the exit status."""
    typed = next(iter(jobs.values())).folder

    def check_all() -> tuple[Path, set[str]]:
        done = set()
        for name, config in jobs.items():
            try:
                previous = None if typed is None else _previous(config, typed / name)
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
                f"{WARNING}{typed} also holds {others[0]}, which is no job of this sweep. "
                "A job is known by its swept keys, in the order typed"
            )
        return typed or folder.new_folder("sweep"), done

    root, done = launcher.once(check_all)
    failed = []
    for number, (name, config) in enumerate(jobs.items(), 1):
        launcher.say(f"job {number} of {len(jobs)}: {name}" + (" has finished already" if name in done else ""))
        if name in done:
            continue
        try:
            train(launcher, replace(config, run_dir=str(root / name)))
        except Interrupted:
            raise
        except RunError as error:
            launcher.report(error)
            failed.append(f"{error.status}: {name}")
    ending = f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished; results are in {root}"
    launcher.say(*launcher.once(lambda: _warnings(root, list(jobs)), interruptible=False), *failed, ending)
    return 1 if failed else 0


def _previous(config: Config, path: Path) -> PreviousRun | None:
    """A job that has lost files is checked against its config alone. If it is not done, it will fail in its turn."""
    try:
        return find_previous(replace(config, run_dir=str(path)), with_new_defaults)
    except Lost:
        saved = folder.saved_config(path)
        return PreviousRun(path, saved and with_new_defaults(saved), None, [])


def _warnings(root: Path, jobs: list[str]) -> list[str]:
    """The jobs' warnings, each once, which would otherwise have scrolled away."""
    warned: dict[str, list[str]] = {}
    for name in jobs:
        for line in warnings_of(root / name):
            warned.setdefault(line, []).append(name)
    return [f"{line} (in {names[0] if len(names) == 1 else f'{len(names)} jobs'})" for line, names in warned.items()]
