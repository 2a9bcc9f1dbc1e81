"""The files of a user's folder."""

import os
from pathlib import Path

from simulator.errors import ConfigError
from simulator.notes import WARNING

DEEPEST = 16


def files_under(root: Path) -> list[Path]:
    """Every file below a folder, in order, less those that a system has left there."""
    if not root.is_dir():
        raise ConfigError(f"{root}: {'is a file, not a' if root.exists() else 'no such'} folder")

    def refuse(error: OSError) -> None:
        raise ConfigError(f"{error.filename}: can't be read: {error.strerror}")

    found = []
    for folder, below, names in os.walk(root, onerror=refuse, followlinks=True):
        if len(Path(folder).relative_to(root).parts) > DEEPEST:
            raise ConfigError(f"{folder}: lies over {DEEPEST} folders deep. Does a link lead back to its own folder?")
        below[:] = filter(_is_users, below)
        found += [Path(folder, name) for name in filter(_is_users, names)]
    return sorted(found)


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")


def left_out(files: list[Path], kind: str) -> list[str]:
    """A warning, if there are any files."""
    return [f"{WARNING}{len(files):,} files are not {kind} and are left out, such as {file}" for file in files[:1]]
