"""Checking all the jobs of a sweep before one starts, and finding which are done and what the others need."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from simulator.cli.launchers import Launcher
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config
from simulator.errors import ConfigError
from simulator.job import resume
from simulator.job.data import resolve_defaults
from simulator.job.job import Job
from simulator.job.prepare import prepare
from simulator.job.resume import PreviousRun
from simulator.job.sources import Sources
from simulator.notes import Notes
from simulator.runs import folder
from simulator.runs.checkpoints import Lost


@dataclass(frozen=True)
class Needs:
    ranks: int
    """How many the job takes when it runs alone."""
    keeps_ranks: bool
    """Whether it must have them: they are several, and `nprocs` has asked for them or they change its bits."""
    room: int
    """How many such jobs `sweep.parallel=auto` may run side by side."""
    is_deterministic: bool | None
    """None where a process can switch between the two."""


def check(
    launcher: Launcher, jobs: dict[str, Config], sources: Sources, verify: Callable[[Job], None]
) -> dict[str, Needs]:
    """The needs of each job that is not done. `verify` may refuse a job too."""
    needs = {}
    for name, config in jobs.items():
        with naming(name):
            previous = launcher.once(functools.partial(_previous, config))
            job, ranks = launcher.prepare(config, functools.partial(prepare, previous=previous, sources=sources))
            verify(job)
        if not (previous and launcher.once(functools.partial(resume.is_done, job.config, previous, with_new_defaults))):
            room = job.most_side_by_side() if launcher.spawns else ranks
            needs[name] = Needs(
                ranks,
                ranks > 1 and (job.uses_ddp or config.nprocs not in ("auto", 1)),
                room if config.nprocs == "auto" else 1,
                None if job.devices.platform.switches_determinism else config.deterministic,
            )
    return needs


def check_without_data(jobs: dict[str, Config]) -> list[str]:
    """The jobs that are not done. They are to run elsewhere, so this machine may lack their data and devices."""
    waiting = []
    for name, config in jobs.items():
        with naming(name):
            if previous := _previous(config):
                device = previous.checkpoint.manifest["device"] if previous.checkpoint else "cpu"
                config = resolve_defaults(resume.inherit(config, device, previous), Notes())
                resume.check_same_training(config, device, previous, Notes())
        if not (previous and resume.is_done(config, previous, with_new_defaults)):
            waiting.append(name)
    return waiting


@contextlib.contextmanager
def naming(job: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.args = (f"job {job}: {error}",)
        raise


def _previous(config: Config) -> PreviousRun | None:
    """A job that has lost files is checked against its config alone. If it is not done, it will fail in its turn."""
    try:
        return resume.find_previous(config, with_new_defaults)
    except Lost:
        assert config.folder is not None
        saved = folder.saved_config(config.folder)
        return PreviousRun(config.folder, saved and with_new_defaults(saved), None, [])
