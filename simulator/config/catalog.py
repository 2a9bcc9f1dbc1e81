"""The groups and presets in conf/, and in a folder of the user's with the same layout."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from simulator.errors import ConfigError, nearest

# Found by its place beside this package, so that a user's own `conf` package can't stand in for it.
CONF = Path(__file__).resolve().parents[2] / "conf"

STUDY = "study"
"""Its files lie beside the groups, and are no options of a run."""

folders = [CONF]
primary: list[Path] = []
"""The file of `--config-name`, if there is one."""


def groups() -> list[str]:
    return sorted({file.parent.name for file in CONF.glob("*/*.yaml")} - {STUDY})


def searched() -> list[Path]:
    """Where a defaults list's files may lie."""
    return list(dict.fromkeys([*folders, *(file.parent for file in primary)]))


def as_typed(group: str) -> str:
    return {"experiment": "+experiment=", STUDY: "fedstack study"}.get(group, f"{group}=")


def options(group: str) -> list[str]:
    return sorted(file.stem for folder in folders for file in (folder / group).glob("*.yaml"))


def file_of(group: str, name: str) -> Path:
    return next(file for folder in folders if (file := folder / group / f"{name}.yaml").is_file())


def is_built_in(group: str, name: str) -> bool:
    return file_of(group, name).is_relative_to(CONF)


def description(group: str, name: str) -> str:
    """An option's first comment."""
    lines = file_of(group, name).read_text(errors="replace").splitlines()
    return next((line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line), "")


def listing(asked: list[str]) -> str:
    """Each option of some groups, with its line. By default, of all."""
    known = list(dict.fromkeys(["experiment", STUDY, "algorithm", "data", "model", *groups()]))
    if unknown := next((group for group in asked if group not in known), None):
        raise ConfigError(f"list {unknown}: no such group. {nearest(unknown, known)}")
    sections = []
    for group in asked or known:
        width = max(map(len, options(group)))
        lines = [f"  {name:{width}}  {description(group, name)}".rstrip() for name in options(group)]
        sections.append("\n".join([as_typed(group), *lines]))
    return "\n\n".join(sections)


@contextlib.contextmanager
def users_folder(given: str | Path | None, name: str | None = None) -> Iterator[None]:
    """In this block, the files of `--config-dir` are options too, and `name` is the primary config.

    A file that could never be chosen is refused.
    """
    files = [] if name is None else _primary(given, name)
    if given is not None:
        folder = Path(given).expanduser().resolve()
        found = [file for group in (*groups(), STUDY) for file in sorted((folder / group).glob("*.y*ml"))]
        if not (found or files or any(folder.glob("hydra/launcher/*.yaml"))):
            raise ConfigError(
                f"--config-dir {given}: {'holds no experiment/NAME.yaml' if folder.is_dir() else 'no such folder'}"
            )
        for file in found:
            if file.suffix != ".yaml":
                raise ConfigError(f"{file}: must be named {file.stem}.yaml")
            if file.stem in options(file.parent.name):
                raise ConfigError(
                    f"{file}: the built-in {file.parent.name} {file.stem} would shadow it. Rename the file"
                )
        folders.append(folder)
    primary[:] = files
    try:
        yield
    finally:
        del folders[1:], primary[:]


def _primary(folder: str | Path | None, name: str) -> list[Path]:
    """The user's file of this name, in `folder` or else the working directory. None for the built-in one."""
    file = Path(folder or ".").expanduser() / Path(f"{name.removesuffix('.yaml')}.yaml").expanduser()
    if not file.is_file():
        if name in ("config", "config.yaml"):
            return []
        others = [each.stem for each in file.parent.glob("*.yaml")]
        advice = "Rename it to end in .yaml" if name.endswith(".yml") else nearest(file.stem, others)
        raise ConfigError(f"--config-name {name}: there is no {file}. {advice}".rstrip(". "))
    if file.stem == "config":
        raise ConfigError(f"{file}: the built-in config would shadow it. Rename it, or use fedstack repeat for a run's")
    return [file.parent.resolve() / file.name]
