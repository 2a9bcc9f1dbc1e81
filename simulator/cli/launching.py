"""Running checked configs one after another, on ranks that we spawn or that torchrun has started."""

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from simulator.config import Config, plain
from simulator.errors import ConfigError, Interrupted, RunError, as_run_error
from simulator.job import Job, prepare
from simulator.rounds import run_rounds
from simulator.runs import folder
from simulator.runs.folder import RunFolder
from simulator.runtime import signals
from simulator.runtime.spawn import LocalRanks
from simulator.runtime.torchrun import Torchrun

T = TypeVar("T")


class Launcher(ABC):
    """Under torchrun every rank makes the same calls on one of these, and the first rank acts for all."""

    @abstractmethod
    def once(self, action: Callable[[], T]) -> T:
        """Do something in one process only. Every process gets its result, or its RunError."""

    @abstractmethod
    def run(self, config: Config) -> None:
        """Run one job, and record how it ended."""

    @abstractmethod
    def report(self, error: RunError) -> bool:
        """Tell the user of an error, once. Returns whether another job can follow it."""

    def sweep(self, jobs: dict[str, Config]) -> int:
        """Check every job, then run them all. Returns the exit status."""
        typed = next(iter(jobs.values())).run_dir

        def check_all() -> Path:
            for name, config in jobs.items():
                signals.check()
                try:
                    prepare(config)
                except ConfigError as error:
                    raise ConfigError(f"job {name}: {error}") from None
                if typed is not None:
                    folder.check_free(Path(typed).expanduser() / name)
            return folder.new_folder("sweep") if typed is None else Path(typed).expanduser()

        root = self.once(check_all)
        failed = {}
        for number, (name, config) in enumerate(jobs.items(), 1):
            self._say(f"job {number} of {len(jobs)}: {name}")
            try:
                self.run(replace(config, run_dir=str(root / name)))
            except RunError as error:
                if not self.report(error) or isinstance(error, Interrupted):
                    return error.exit_code
                failed[name] = error
        lines = [f"{error.status}: {name}" for name, error in failed.items()]
        self._say("\n".join([*lines, f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished; results are in {root}"]))
        return 1 if failed else 0

    def _say(self, text: str) -> None:
        self.once(lambda: print(text, flush=True))


class Spawning(Launcher):
    def __init__(self, ranks: LocalRanks) -> None:
        self._ranks = ranks

    def once(self, action: Callable[[], T]) -> T:
        return action()

    def run(self, config: Config) -> None:
        with contextlib.ExitStack() as stack:
            _check_folder(config)
            with signals.immediate():
                job = prepare(config)
            size = job.processes()
            run = _claim(job, size, stack)
            try:
                results = self._ranks.submit(size, run_rounds, (job, run.path))
                del job
                metrics = results()[0]
            except RunError as error:
                run.fail(error)
                raise
            run.finish(metrics)

    def report(self, error: RunError) -> bool:
        _show(error)
        return True


class UnderTorchrun(Launcher):
    def __init__(self, torchrun: Torchrun) -> None:
        self._torchrun, self._group = torchrun, torchrun.group

    def once(self, action: Callable[[], T]) -> T:
        result: Any = self._group.together(lambda: None if self._group.rank else action())[0]
        return result

    def run(self, config: Config) -> None:
        group = self._group
        with contextlib.ExitStack() as stack:
            self.once(lambda: _check_folder(config))
            job: Job = self._torchrun.once_a_node(lambda: prepare(replace(config, nprocs=group.local_size)))
            job = replace(job, config=replace(job.config, nprocs=config.nprocs))
            if config.nprocs not in ("auto", group.local_size, group.size):
                job.notes.append(f"warning: nprocs={config.nprocs} has no effect, since torchrun started {group.size}")
            run = self.once(lambda: _claim(job, group.size, stack))
            try:
                metrics = run_rounds((job, run.path), group)
                group.disconnect()
                self.once(lambda: run.finish(metrics))
            except (Exception, KeyboardInterrupt) as caught:
                error = as_run_error(caught, group.rank)
                if error.agreed:
                    if not group.rank:
                        run.fail(error)
                elif (first := self._torchrun.first_failure(str(error)))[0] or not group.rank:
                    # Rank 0 may be the one that died.
                    run.fail(error if first[0] else RunError(first[1]))
                raise error from None

    def report(self, error: RunError) -> bool:
        if not error.agreed:
            if self._torchrun.first_failure(str(error))[0]:
                _show(error)
            sys.stdout.flush()
            # Leaving the group in order would wait for ranks that may be gone.
            os._exit(error.exit_code)
        if not self._group.rank:
            _show(error)
        # torchrun kills every rank as soon as one exits.
        with contextlib.suppress(RunError):
            self._group.gather("shown")
        return True


def launch(configure: Callable[[], dict[str, Config]], sweep: bool) -> int:
    """Run what `configure` returns, and give the exit status."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.deferred())
        launcher: Launcher
        if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
            torchrun = Torchrun()
            stack.enter_context(torchrun.joined())
            launcher = UnderTorchrun(torchrun)
        else:
            launcher = Spawning(stack.enter_context(LocalRanks()))
        try:
            jobs = launcher.once(configure)
            if sweep:
                return launcher.sweep(jobs)
            launcher.run(*jobs.values())
            return 0
        except (Exception, KeyboardInterrupt) as caught:
            error = as_run_error(caught, 0)
            launcher.report(error)
            return error.exit_code


def _check_folder(config: Config) -> None:
    if config.run_dir is not None:
        folder.check_free(Path(config.run_dir).expanduser())


def _claim(job: Job, size: int, stack: contextlib.ExitStack) -> RunFolder:
    """Take the job's folder until `stack` closes, and write its config there."""
    config = job.config
    path = folder.new_folder(config.algorithm.name) if config.run_dir is None else Path(config.run_dir).expanduser()
    stack.enter_context(folder.locked(path))
    folder.check_free(path)
    facts = {"engine": config.engine, "pack_size": config.pack_size, "world_size": size, "device": job.devices.kind}
    run = RunFolder(path, {**facts, "split_hash": job.data.split_hash, "labels": job.data.labels.tolist()})
    run.begin(plain(replace(config, run_dir=str(path))))
    return run


def _show(error: RunError) -> None:
    print(f"fedstack: {'error: ' * (not isinstance(error, Interrupted))}{error}", file=sys.stderr, flush=True)
