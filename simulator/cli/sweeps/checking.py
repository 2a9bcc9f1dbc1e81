"""Checking all the jobs of a sweep before one starts, and finding which are done or stale and what the others need."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from simulator.cli.launchers import Launcher
from simulator.config import schema
from simulator.config.compose import with_new_defaults
from simulator.config.config import Config, place, to_dict
from simulator.config.keys import OPEN
from simulator.errors import ConfigError, naming
from simulator.job import resume
from simulator.job.data import Population, build_population, load_data, resolve_defaults
from simulator.job.identity import Identity, named_in, users_objects
from simulator.job.job import Job
from simulator.job.prepare import prepare
from simulator.job.resume import PreviousRun, Stale
from simulator.job.sources import Sources
from simulator.notes import Notes
from simulator.runs import folder
from simulator.runs.checkpoints import Lost
from simulator.runs.migrate import REVISION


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
    stale: str | None
    """Why it must start anew, if the run in its folder can't go on."""


def check(
    launcher: Launcher, jobs: dict[str, Config], sources: Sources, verify: Callable[[Job], None]
) -> dict[str, Needs]:
    """The needs of each job that is not done. `verify` may refuse a job too."""
    needs = {}
    for name, config in jobs.items():
        with naming(f"job {name}"):
            previous, stale = launcher.once(functools.partial(_previous, config)), None
            try:
                job, ranks = launcher.prepare(config, functools.partial(prepare, previous=previous, sources=sources))
                if previous and not previous.checkpoint:
                    launcher.once(functools.partial(_check_source, job.population, previous))
            except Stale as error:
                config, previous, stale = launcher.once(functools.partial(anew, config)), None, error.reason
                job, ranks = launcher.prepare(config, functools.partial(prepare, sources=sources))
            verify(job)
        if not (previous and launcher.once(functools.partial(resume.is_done, job.config, previous))):
            room = job.most_side_by_side() if launcher.spawns else ranks
            needs[name] = Needs(
                ranks,
                ranks > 1 and (job.uses_ddp or config.nprocs not in ("auto", 1)),
                room if config.nprocs == "auto" else 1,
                None if job.devices.platform.switches_determinism else config.deterministic,
                stale,
            )
    return needs


def check_for_elsewhere(jobs: dict[str, Config], sources: Sources) -> dict[str, str | None]:
    """The jobs that are not done, each with why it is stale, if it is. This machine may lack their data and devices."""
    waiting: dict[str, str | None] = {}
    for name, config in jobs.items():
        with naming(f"job {name}"):
            Identity.of(config)  # This reads the code that all jobs will run.
            if previous := _previous(config):
                device = previous.checkpoint.manifest["device"] if previous.checkpoint else "cpu"
                config = resolve_defaults(resume.inherit(config, device, previous), Notes())
                resume.check_same_training(config, device, previous, Notes())
        try:
            if not (previous and _is_done_for_sure(config, previous, sources)):
                waiting[name] = None
        except Stale as error:
            waiting[name] = error.reason
    return waiting


def anew(config: Config) -> Config:
    """For a new run in place of the one in its folder, which decides again what that one decided for itself."""
    assert config.folder is not None
    values, saved = to_dict(config) | {"resume": "auto"}, folder.saved_config(config.folder)
    for key in folder.start_of(config.folder).get("automatic", []) if saved else ():
        (section, last), (before, _) = place(values, key), place(saved or {}, key)
        if key in OPEN and section.get(last) == before.get(last):
            section[last] = OPEN[key]
    return schema.build(values)


def _is_done_for_sure(config: Config, previous: PreviousRun, sources: Sources) -> bool:
    """Raises Stale. If its code or data is not to be had here, the node that gets the job will judge it."""
    resume.continued_identity(config, previous, Notes())
    if not resume.is_done(config, previous) or len(users_objects(config)) < len(named_in(config)):
        return False
    try:
        config, source = load_data(config, str(previous.record.get("device", "cpu")), previous, Notes(), sources)
        population = build_population(config, source, Notes(), previous)
    except ConfigError:
        return False
    _check_source(population, previous)
    return True


def _check_source(population: Population, previous: PreviousRun) -> None:
    """By the summary. Without a checkpoint, an earlier release's data can't be read as it was then."""
    saved = folder.summary_of(previous.path).get("source_hash", population.source_hash)
    if (previous.checkpoint or previous.record.get("revision") == REVISION) and saved != population.source_hash:
        raise Stale(previous.path, "the data has changed since it was trained", "Start a new run for that")


def _previous(config: Config) -> PreviousRun | None:
    """A job that has lost files is checked against its config alone. If it is not done, it will fail in its turn."""
    try:
        return resume.find_previous(config)
    except Lost:
        assert config.folder is not None
        saved = folder.saved_config(config.folder)
        return PreviousRun(config.folder, saved and with_new_defaults(saved), None, [])
