"""The secret from which a run under privacy draws its noise and its samples, if its data is not public.

Whoever knows the draws can take the noise off the model. So can whoever sees two different trainings with the same
noise, which is why the secret's file also says what it has served for.
"""

import hashlib
import json
import secrets
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from simulator import __version__
from simulator.config.config import to_dict
from simulator.config.environment import nodes_of
from simulator.config.keys import FREE_ON_RESUME, PATHS
from simulator.errors import ConfigError
from simulator.job.job import Job
from simulator.runs.files import sync, writing
from simulator.runs.folder import SECRET

BITS = 128


class Secret(NamedTuple):
    value: str
    """In hex."""
    training: str
    """A hash of all that decides the updates to which its noise is added."""

    def given_to(self, job: Job) -> Job:
        privacy = replace(job.config.privacy, secret=int(self.value, 16))
        return replace(job, config=replace(job.config, privacy=privacy))

    def save(self, run: Path) -> None:
        """For its owner's eyes alone. It reaches the disk before any checkpoint does."""
        if _read(run) != self:
            with writing(file := run / SECRET):
                file.touch(0o600)
                file.write_text(json.dumps(self._asdict()) + "\n")
                sync(file)
                sync(run)


def choose_secret(job: Job, resumed: Path | None, repeated: Path | None) -> Secret | None:
    """That of the run which is `resumed`, or `repeated` without overrides; else a new one. One process calls this."""
    config, notes, done = job.config, job.notes, job.checkpoint.round if job.checkpoint else 0
    if not config.privacy.adds_noise:
        return None
    if config.data.public:
        notes.info("privacy: the noise follows from the seed, since data.public=true")
        return None
    if resumed and (own := _read(resumed)):
        return own
    if resumed and done:
        if config.rounds == done:
            return None
        raise ConfigError(
            f"resume: {resumed / SECRET} is missing or can't be read, and this run's noise comes from it. "
            f"Put it back, or start anew with: fedstack repeat {resumed}"
        )
    secret = Secret(secrets.token_hex(BITS // 8), _training(job))
    if repeated and (first := _read(repeated)) and first.training == secret.training:
        secret = first
    elif repeated:
        why = "its data, code, config or device was another" if first else f"it has no {SECRET} that can be read"
        notes.info(f"privacy: the noise is not that of {repeated}, since {why}")
    notes.info(f"privacy: the noise and the sampling come from {SECRET} in the run's folder. Keep it to yourself")
    return secret


def _read(run: Path) -> Secret | None:
    try:
        secret = Secret(**json.loads((run / SECRET).read_bytes()))
        return secret if len(bytes.fromhex(secret.value)) == BITS // 8 else None
    except (OSError, ValueError, TypeError):
        return None


def _training(job: Job) -> str:
    """Files count by their content, which the job's identity has."""
    settings = {".".join(key): value for key, value in nodes_of(to_dict(job.config)) if not isinstance(value, dict)}
    free = tuple(f"{key}." for key in (*FREE_ON_RESUME, *PATHS))
    kept = {key: value for key, value in settings.items() if not f"{key}.".startswith(free)}
    facts = json.dumps([__version__, kept, job.identity(), job.code], sort_keys=True, default=str)
    return hashlib.sha256(facts.encode()).hexdigest()
