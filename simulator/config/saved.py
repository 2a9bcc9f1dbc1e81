"""A run folder's config as the base for typed overrides: to resume, score or repeat that run."""

from pathlib import Path

from simulator.config.compose import Values, compose, upgraded
from simulator.config.config import PATHS, place
from simulator.config.overrides import Setting
from simulator.errors import ConfigError
from simulator.runs import folder

# What each setting that was left open stood at, before the run decided it.
OPEN = {"engine": "auto", "pack_size": "auto", "system.partial_work": "auto", "schedule.rounds": None}


def for_training(settings: list[Setting], job: str | None) -> Values:
    """The settings on top of the defaults, or of the run that they resume. `job` is its name in a sweep."""
    typed = {setting.key: setting.value for setting in settings}
    if typed.get("resume") in (True, "auto") and isinstance(run_dir := typed.get("run_dir"), str):
        path = Path(compose(settings)["run_dir"] if "${" in run_dir else run_dir).expanduser() / (job or "")
        if folder.holds_run(path) and (base := _base(path)):
            return compose(settings, base)
        if typed["resume"] is True:
            raise folder.no_run(path)
    return compose(settings)


def for_scoring(settings: list[Setting], path: Path) -> Values:
    for setting in settings:
        if setting.key in ("run_dir", "resume", "rounds", "init_weights", "algorithm"):
            raise ConfigError(f"{setting.key}: has no meaning for a command that takes the latest checkpoint of {path}")
    return compose(settings, _required(path) | {"rounds": 0, "nprocs": "auto", "callbacks": {}})


def for_repeating(settings: list[Setting], path: Path) -> Values:
    """What the run decided for itself is decided again if the overrides could bear on it."""
    base = _required(path)
    typed = {setting.key for setting in settings} - {"run_dir", "nprocs", "resume"}
    for key in folder.start_of(path).get("automatic", []):
        if "rounds" in typed if key == "schedule.rounds" else typed:
            section, last = place(base, key)
            section[last] = OPEN[key]
    return compose(settings, base)


def left_open(values: Values) -> list[str]:
    return [key for key, word in OPEN.items() if (at := place(values, key))[0][at[1]] == word]


def _required(path: Path) -> Values:
    if not folder.holds_run(path) or not (base := _base(path)):
        raise ConfigError(f"{path}: not a run folder" + ("" if path.exists() else "; it doesn't exist"))
    return base


def _base(path: Path) -> Values | None:
    """The saved config, with its relative paths and its modules still found from another working directory."""
    if (saved := folder.saved_config(path)) is None:
        return None
    values = upgraded(saved) | {"run_dir": None, "resume": False}
    origin = folder.origin(path)
    if origin != Path.cwd().resolve():
        values["code_dir"] = values["code_dir"] or str(origin)
        for key in (*PATHS, "code_dir"):
            section, last = place(values, key)
            if isinstance(section.get(last), str) and (origin / section[last]).exists():
                section[last] = str(origin / section[last])
    return values
