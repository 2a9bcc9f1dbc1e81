"""What the options of every config group have in common, and how the user's own code is found."""

import contextlib
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from typing_extensions import dataclass_transform

from simulator.errors import ConfigError, one_line, without_secrets

T = TypeVar("T")
OPTIONS: dict[str, dict[str, Any]] = {}
"""By group and name, those whose modules have been imported."""
LIVE = "python:"
"""A name that begins so stands for an object that was given to `simulator.run`."""
Reasons = dict[str, object]
"""Under some keys, with spaces between them: why they can't act, or something false if they can.

A section stands for all its keys, and a group for its choice too."""


class Range(NamedTuple):
    """The limits of a number, as in `Annotated[int, Range(1, 100)]`."""

    least: float = -math.inf
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def holds(self, value: float) -> bool:
        return self.least <= value <= self.most and self.above < value < self.below

    def __str__(self) -> str:
        limits = {"at least": self.least, "above": self.above, "at most": self.most, "below": self.below}
        given = {word: f"{limit:,}" for word, limit in limits.items() if math.isfinite(limit)}
        if given.keys() == {"at least", "at most"}:
            return "from {} to {}".format(*given.values())
        return " and ".join(map(" ".join, given.items()))


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Positive = Annotated[float, Range(above=0)]
NotNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Fraction = Annotated[float, Range(0, below=1)]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def option(choice: str) -> Callable[[type[T]], type[T]]:
    """Makes a class a frozen dataclass whose fields are its keys and, if it is ours, the choice `GROUP=NAME,...`."""

    def register(kind: type[T]) -> type[T]:
        group, names = choice.split("=")
        if kind.__module__.startswith("simulator."):
            OPTIONS.setdefault(group, {}).update(dict.fromkeys(names.split(","), kind))
        return dataclass(frozen=True)(kind)

    return register


def derived() -> Any:
    """A field that is worked out at start-up. It is no setting, and is not saved."""
    return field(default=None, kw_only=True, compare=False, repr=False, metadata={"derived": True})


def settings_of(kind: Any) -> list["Field[Any]"]:
    return [each for each in fields(kind) if not each.metadata]


@dataclass(frozen=True)
class Choice:
    """One option of a config group, such as `algorithm=fedprox`. Its defaults are in conf/GROUP/NAME.yaml."""

    name: str = field(default="", kw_only=True)

    shared: ClassVar[tuple[str, ...]] = ()
    """Keys that mean the same for every option, so that a preset's values for them survive another choice."""
    rivals: ClassVar[tuple[str, ...]] = ()
    """Keys of which only one may have a value, so that typing one drops a preset's value for another."""

    def without_effect(self, run: Any) -> Reasons:
        """For the warning about settings that do nothing. `run` is the `Facts` of `job/effects.py`."""
        return {}


@dataclass(frozen=True)
class Custom(Choice):
    """A user's own class or function, named and called by Hydra's convention."""

    _target_: str
    arguments: dict[str, Any]
    """Every other key of the group."""

    def instantiate(self, group: str) -> Any:
        """A live object is not called, unless it is a class or a function."""
        from hydra.utils import instantiate

        target = locate(self._target_, f"{group}._target_")
        with users_code(f"{group}._target_={self._target_}"):
            if not self._target_.startswith(LIVE):
                return instantiate({"_target_": self._target_, **self.arguments}, _convert_="all")
            if inspect.isroutine(target) or isinstance(target, type | functools.partial):
                return target(**instantiate(self.arguments, _convert_="all"))  # Which fills in ${oc.env:NAME}.
            if self.arguments:
                raise TypeError(f"it has been made already, so it takes no {next(iter(self.arguments))}")
            return target


@dataclass(frozen=True, eq=False)
class Live:
    """An object of the caller's."""

    name: str
    value: Any = field(repr=False)
    travels: bool = True
    """Whether other processes need it."""

    def described(self, mark: str | None) -> str:
        """Its name, with a mark or else its plain attributes, for people to know it by."""
        value = self.value
        kind = getattr(value, "func", value)
        named = getattr(kind, "__qualname__", type(kind).__qualname__) if self.travels else "data"
        own = {} if isinstance(value, type) else getattr(value, "keywords", None) or getattr(value, "__dict__", {})
        plain = (
            f"{key}={v}" for key, v in own.items() if type(v) in (bool, int, float, str) and v != "" and key[0] != "_"
        )
        return without_secrets(f"{named}({mark or ', '.join(plain)})")


_code_dir: list[str] = []
_live: dict[str, Live] = {}


def import_from(folder: str | None, live: Mapping[str, Live] | None = None) -> None:
    """Look for the user's modules in this folder, and only then in the working directory."""
    _code_dir[:] = [] if folder is None else [os.path.abspath(os.path.expanduser(folder))]
    _live.clear()
    _live.update(live or {})


def locate(name: str, key: str) -> Any:
    """What a dotted name stands for. `key` is the setting that holds it."""
    from hydra.utils import get_object

    if name.startswith(LIVE) and name not in _live:
        raise ConfigError(f"{key}={name}: this run was started by simulator.run, which must be given that object again")
    with users_code(f"{key}={name}"):
        return _live[name].value if name in _live else get_object(name)


@contextlib.contextmanager
def users_code(setting: str) -> Iterator[None]:
    """Let the user's modules win while they load, and stay importable afterwards without shadowing anyone's."""
    folders = [*_code_dir, os.getcwd()]
    sys.path[:0] = folders
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ConfigError(f"{setting}: {one_line(cause)}") from error
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path.extend(folder for folder in folders if folder not in sys.path)
