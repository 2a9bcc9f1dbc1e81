"""A sweep: check all its jobs, then run them."""

from dataclasses import replace
from pathlib import Path

from simulator.cli.commands import train
from simulator.cli.launchers import Launcher
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config
from simulator.errors import ConfigError, Interrupted, RunError, warn
from simulator.job.prepare import prepare
from simulator.job.resume import find_previous, is_done
from simulator.notes import WARNING
from simulator.runs import folder


def run_sweep(launcher: Launcher, jobs: dict[str, Config]) -> int:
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
    launcher.say(*failed, f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished; results are in {root}")
    return 1 if failed else 0
