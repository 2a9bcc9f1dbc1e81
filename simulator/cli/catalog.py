"""The groups and presets in conf/."""

from pathlib import Path

# Found by its place beside this package, so that a user's own `conf` package can't stand in for it.
CONF = Path(__file__).resolve().parents[2] / "conf"


def groups() -> list[str]:
    return sorted({file.parent.name for file in CONF.glob("*/*.yaml")})


def options(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))
