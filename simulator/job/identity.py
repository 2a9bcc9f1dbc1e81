"""What a result belongs to besides its config and its data: the user's code, objects and files.

A run records it, and whatever goes on from that run, scores it or takes its result for done compares it first.
Only what both sides have is compared, so a run that recorded less does not turn stale for that.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simulator.choices import LIVE, Custom, import_from, locate
from simulator.config.config import Config, place, to_dict
from simulator.config.environment import hashes_of_secrets, nodes_of
from simulator.config.keys import PATHS
from simulator.errors import ConfigError
from simulator.job.code import code_hashes
from simulator.job.states import State
from simulator.models.language.published import hash_of_file

PUBLISHED = "the pretrained model"
PART_OF_THE_DATA = ("partition.path", "system.trace")
"""Reports go by these files' hashes too. A run that goes on compares them with its data."""


@dataclass(frozen=True)
class Identity:
    """A hash is that of each version, joined by +, if the run was told to go on after a change."""

    code: dict[str, str] = field(default_factory=dict)
    """By dotted name, the hash of each class or function; by key, that of each file or variable of the environment."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Under `simulator.run`, by each object's name: its `hash`, and some of its `numbers`."""

    @classmethod
    def of(cls, config: Config) -> "Identity":
        """It loads the user's code, and must come before any of that runs."""
        import_from(config.code_dir, config.live)
        code = code_hashes(list(users_objects(config))) | _file_hashes(config) | hashes_of_secrets(config)
        return cls(code, {name: {"hash": own.hash, "numbers": own.numbers} for name, own in _states(config).items()})

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Identity":
        """From a checkpoint's manifest or a summary."""
        return cls(record.get("code", {}), record.get("states", {}))

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value}

    def changes_since(self, saved: "Identity") -> list[str]:
        edited = [name for name, now in self.code.items() if not saved.code.get(name, now).endswith(now)]
        edited = [name for name in edited if name not in PART_OF_THE_DATA]
        changes = [
            f"the {'content' if name in (*PATHS, PUBLISHED) else 'code'} of {name} has changed" for name in edited
        ]
        for name, now in self.states.items():
            was = saved.states.get(name, now)
            if not was["hash"].endswith(now["hash"]):
                pairs = ((key, was["numbers"].get(key, new), new) for key, new in now["numbers"].items())
                numbers = ", ".join(f"{key} was {old}, now {new}" for key, old, new in pairs if old != new)
                if numbers or not edited:
                    changes.append(f"{name.removeprefix(LIVE)} has changed" + (f" ({numbers})" if numbers else ""))
        return changes

    def after(self, saved: "Identity") -> "Identity":
        """What a run records that has begun as `saved` and goes on as this."""

        def joined(was: str, now: str) -> str:
            return was if was.endswith(now) else f"{was}+{now}"

        code = {name: joined(saved.code.get(name, now), now) for name, now in self.code.items()}
        states = {
            name: now | {"hash": joined(saved.states.get(name, now)["hash"], now["hash"])}
            for name, now in self.states.items()
        }
        files = {name: was for name, was in saved.code.items() if name in PATHS}  # They may be gone by now.
        return Identity(files | code, saved.states | states)


def named_in(config: Config) -> list[str]:
    """The dotted names and objects that bear on the result. Callbacks may not; see `job/steering.py`."""
    chosen = [to_dict(part) for part in vars(config).values() if isinstance(part, Custom)]
    names = [value for own in chosen for key, value in nodes_of(own) if key[-1:] == ("_target_",)]
    names += [getattr(config.algorithm, "server_target", None), getattr(config.task, "loss", None)]
    names += [getattr(config.data, "collate", None)]
    named = (name for name in (*names, *config.eval.metrics) if isinstance(name, str))
    return [name for name in dict.fromkeys(named) if "." in name or name.startswith(LIVE)]


def users_objects(config: Config) -> dict[str, Any]:
    """What those names stand for. One that can't be found is refused where it is used."""
    found = {}
    for name in named_in(config):
        with contextlib.suppress(ConfigError):
            found[name] = locate(name, name)
    return found


@contextlib.contextmanager
def keeping_identity(config: Config) -> Iterator[None]:
    """For a block that runs the caller's objects. The caches and logs that it fills don't make them other objects."""
    import_from(config.code_dir, config.live)
    before = _states(config)
    try:
        yield
    finally:
        _states(config, before)


def _states(config: Config, before: Mapping[str, State] | None = None) -> dict[str, State]:
    """A command's code is what its files say, and data has a hash of its content."""
    objects = {} if config.live is None else users_objects(config)
    objects.pop(getattr(config.data, "_target_", ""), None)
    return {name: State(value, (before or {}).get(name), name == f"{LIVE}model") for name, value in objects.items()}


def _file_hashes(config: Config) -> dict[str, str]:
    values, hashes = to_dict(config), {}
    for key in (each for each in PATHS if each != "data.path"):
        section, last = place(values, key)
        with contextlib.suppress(OSError):
            if isinstance(section.get(last), str) and (file := Path(section[last]).expanduser()).is_file():
                hashes[key] = hash_of_file(file)[:8]
    return hashes | ({PUBLISHED: own} if (own := config.model.published_hash) else {})
