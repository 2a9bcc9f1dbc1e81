"""One interface to ranks that we spawn and to ranks that torchrun has started."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch

from simulator import __version__
from simulator.config.config import Config, differences, to_dict
from simulator.config.keys import BY_NODE
from simulator.errors import ENDINGS, ConfigError, RunError, as_run_error, show
from simulator.job.job import Job
from simulator.runs.progress import say
from simulator.runs.summary import RunFolder
from simulator.runtime import signals
from simulator.runtime.group import Group
from simulator.runtime.pinned import pinning
from simulator.runtime.spawn import LocalRanks, Work
from simulator.runtime.torchrun import Torchrun

T = TypeVar("T")


class Launcher(ABC):
    """Under torchrun every rank makes the same calls on one of these, and the first rank acts for all."""

    spawns = False
    group: Group
    """The processes that run the command."""

    @abstractmethod
    def once(self, action: Callable[[], T], interruptible: bool = True) -> T:
        """Do something in one process only. Every process gets its result, or its RunError."""

    @abstractmethod
    def configure(self, words: list[str], read: Callable[[list[str]], dict[str, Config]]) -> dict[str, Config]:
        """Each job's config from this process's arguments, once it is known that all nodes mean the same."""

    @abstractmethod
    def prepare(self, config: Config, make: Callable[[Config], Job]) -> tuple[Job, int]:
        """The job, made once for each node, and the number of ranks that will run it."""

    @abstractmethod
    def submit(self, size: int, work: Work, job: object) -> Callable[[], Any]:
        """Give every rank `work(job, group)`. The function returned waits for a result, or raises a RunError."""

    @abstractmethod
    def record(self, error: RunError, run: RunFolder) -> None:
        """Write into the run folder how the job failed."""

    @abstractmethod
    def report(self, error: RunError) -> None:
        """Tell the user of an error, once. It returns only if another job could follow."""

    def say(self, *lines: str) -> None:
        self.once(lambda: say("\n".join(lines)), interruptible=False)


class Spawning(Launcher):
    spawns = True

    def __init__(self, ranks: LocalRanks) -> None:
        self._ranks, self.group = ranks, Group()

    def once(self, action: Callable[[], T], interruptible: bool = True) -> T:
        with signals.immediate() if interruptible else contextlib.nullcontext():
            return action()

    def configure(self, words: list[str], read: Callable[[list[str]], dict[str, Config]]) -> dict[str, Config]:
        return self.once(lambda: read(words))

    def prepare(self, config: Config, make: Callable[[Config], Job]) -> tuple[Job, int]:
        job = self.once(lambda: make(config))
        size = job.processes()
        if not job.devices.platform.switches_determinism:
            self._ranks.keep_only_for(job.config.deterministic)
        if size > 1 and config.nprocs == "auto" and not job.uses_ddp and not job.devices.ids:
            size = max(size, self._ranks.running)  # A sweep keeps the ranks that it has, rather than start fewer.
        return job, size

    def submit(self, size: int, work: Work, job: object) -> Callable[[], Any]:
        results = self._ranks.submit(size, work, job)
        return lambda: results()[0]

    def record(self, error: RunError, run: RunFolder) -> None:
        run.fail(error)

    def report(self, error: RunError) -> None:
        show(error)


class OnOneRank(Spawning):
    """For a job that runs beside others. The places go round its devices, which several may thus share."""

    def __init__(self, place: int) -> None:
        super().__init__(LocalRanks())
        self._place = place

    def prepare(self, config: Config, make: Callable[[Config], Job]) -> tuple[Job, int]:
        job = self.once(lambda: make(replace(config, nprocs=1)))
        own = (ids[self._place % len(ids)],) if (ids := job.devices.ids) else ()
        return replace(job, config=replace(job.config, nprocs=config.nprocs), devices=replace(job.devices, ids=own)), 1


class UnderTorchrun(Launcher):
    def __init__(self, torchrun: Torchrun) -> None:
        self._torchrun, self.group = torchrun, torchrun.group

    def once(self, action: Callable[[], T], interruptible: bool = True) -> T:
        result: Any = self.group.together(lambda: None if self.group.rank else action(), interruptible)[0]
        return result

    def configure(self, words: list[str], read: Callable[[list[str]], dict[str, Config]]) -> dict[str, Config]:
        group = self.group
        self._check_alike("software", lambda: {"fedstack": __version__, "torch": torch.__version__})
        if len(set(group.gather(tuple(words)))) == 1:
            return self.once(lambda: read(words))
        jobs = group.together(lambda: read(words))[group.rank]
        self._check_alike("jobs", lambda: {"jobs": list(jobs)})
        for config in jobs.values():
            self._check_alike("config", functools.partial(to_dict, config))
        return jobs

    def _check_alike(self, what: str, describe: Callable[[], dict[str, Any]]) -> None:
        """Each node's first rank describes itself."""
        first, *others = self.group.together(lambda: None if self.group.local_rank else describe())
        for rank, other in enumerate(others, 1):
            if first and other and (found := list(differences(first, other, BY_NODE))):
                listed = "; ".join(f"{key} is {one} on rank 0 and {two} on rank {rank}" for key, one, two in found)
                raise ConfigError(f"the nodes must have the same {what}, but {listed}").by_all()

    def prepare(self, config: Config, make: Callable[[Config], Job]) -> tuple[Job, int]:
        group = self.group
        job: Job = self._torchrun.once_a_node(
            lambda: make(replace(config, nprocs=group.local_size, world_size=group.size))
        )
        if group.size > group.local_size:
            self._check_alike("data and model", job.identity)
        if config.nprocs not in ("auto", group.local_size, group.size):
            job.notes.warn(f"nprocs={config.nprocs} has no effect, since torchrun started {group.size}")
        return replace(job, config=replace(job.config, nprocs=config.nprocs)), group.size

    def submit(self, size: int, work: Work, job: object) -> Callable[[], Any]:
        def result() -> Any:
            try:
                return work(job, self.group)
            except ENDINGS as error:
                raise as_run_error(error, self.group.rank) from None
            finally:
                self.group.disconnect()

        return result

    def record(self, error: RunError, run: RunFolder) -> None:
        if error.agreed:
            if self.group.rank == 0:
                run.fail(error)
            return
        # The first rank to fail writes too, since rank 0 may be the one that died.
        is_first, message = self._torchrun.first_failure(str(error))
        if is_first or self.group.rank == 0:
            run.fail(error if is_first else RunError(message))

    def report(self, error: RunError) -> None:
        if not error.agreed:
            if self._torchrun.first_failure(str(error))[0]:
                show(error)
            # Leaving the group in order would wait for ranks that may be gone.
            os._exit(error.exit_code)
        if self.group.rank == 0:
            show(error)
        # torchrun kills every rank as soon as one exits.
        with contextlib.suppress(RunError):
            self.group.gather("shown")


@contextlib.contextmanager
def launcher_here() -> Iterator[Launcher]:
    """The launcher that fits how this process was started."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        # Until all ranks are there, a signal ends this one at once: its agent may want to start it again.
        torchrun = Torchrun()
        with signals.deferred(), torchrun.joined(), pinning({}):
            yield UnderTorchrun(torchrun)
    else:
        with signals.deferred(), LocalRanks() as ranks, pinning({}):
            yield Spawning(ranks)


def launch(command: Callable[[Launcher], int]) -> int:
    """Run a command, show any error, and give the exit status."""
    with launcher_here() as launcher:
        try:
            return command(launcher)
        except ENDINGS as caught:
            error = as_run_error(caught, 0)
            launcher.report(error)
            return error.exit_code
