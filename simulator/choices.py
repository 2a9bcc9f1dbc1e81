"""What the options of every config group have in common."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from simulator.errors import ConfigError, one_line


@dataclass(frozen=True)
class Choice:
    """One option of a config group, such as `algorithm=fedprox`. Its defaults are in conf/GROUP/NAME.yaml."""

    name: str = field(default="", kw_only=True)

    shared: ClassVar[tuple[str, ...]] = ()
    """Keys that mean the same for every option, so that a preset's values for them survive another choice."""


@dataclass(frozen=True)
class Custom(Choice):
    """A user's own class or function, named and called by Hydra's convention."""

    _target_: str
    arguments: dict[str, Any]
    """Every other key of the group."""

    def instantiate(self, group: str) -> Any:
        from hydra.utils import instantiate

        try:
            with _users_folders_first():
                return instantiate({"_target_": self._target_, **self.arguments}, _convert_="all")
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ConfigError(f"{group}._target_={self._target_}: {one_line(cause)}") from error


_code_dir: list[str] = []


def import_from(folder: str | None) -> None:
    """Look for the user's modules in this folder, and only then in the working directory."""
    _code_dir[:] = [] if folder is None else [os.path.abspath(os.path.expanduser(folder))]


@contextlib.contextmanager
def _users_folders_first() -> Iterator[None]:
    """Let the user's modules win while they load, and stay importable afterwards without shadowing anyone's."""
    folders = [*_code_dir, os.getcwd()]
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path.extend(folder for folder in folders if folder not in sys.path)
