"""A run folder's config as the base for typed overrides: to resume, score or repeat that run."""

from pathlib import Path

from simulator.config.compose import Values, compose, with_new_defaults
from simulator.config.config import place
from simulator.config.keys import OPEN, PATHS
from simulator.config.overrides import Override, read
from simulator.errors import ConfigError, warn
from simulator.notes import WARNING
from simulator.runs import folder
from simulator.runs.migrate import has_seeded_noise


def for_training(overrides: list[Override], job: str | None) -> Values:
    """The settings on top of the defaults, or of the run that they resume. `job` is its name in a sweep."""
    typed = {override.key: override.value for override in overrides}
    if typed.get("resume") in (True, "auto") and isinstance(run_dir := typed.get("run_dir"), str):
        path = Path(compose(overrides)["run_dir"] if "${" in run_dir else run_dir).expanduser() / (job or "")
        if folder.holds_run(path) and (base := _base(path)):
            # A job's saved config is that of the run alone, so it doesn't say how the sweep runs.
            preset = [override for override in overrides if override.key == "experiment"]
            return compose(overrides, base | {"sweep": compose(preset)["sweep"]} if job else base)
        if typed["resume"] is True:
            raise folder.no_run(path)
    return compose(overrides)


def for_scoring(overrides: list[Override], path: Path) -> Values:
    for override in overrides:
        if override.key in ("run_dir", "resume", "rounds", "init_weights", "algorithm"):
            raise ConfigError(
                f"{override.key}: has no meaning for a command that takes the latest checkpoint of {path}"
            )
    return compose(overrides, _required(path) | {"rounds": 0, "nprocs": "auto", "callbacks": {}})


def for_repeating(overrides: list[Override], path: Path) -> Values:
    """What the run decided for itself is decided again if the overrides could bear on it."""
    base = _required(path)
    typed = _changed_keys(overrides)
    if typed and has_seeded_noise(folder.saved_config(path) or {}):
        base["data"]["public"] = with_new_defaults({"data": {"name": base["data"]["name"]}})["data"]["public"]
    for key in folder.start_of(path).get("automatic", []):
        if "rounds" in typed if key == "schedule.rounds" else typed:
            section, last = place(base, key)
            section[last] = OPEN[key]
    return compose(overrides, base)


def repeated(words: list[str]) -> Path | None:
    """The run of which a command is a plain `repeat`, which keeps the bits."""
    is_plain = words[:1] == ["repeat"] and not _changed_keys(read(words[2:], False)[0][1])
    return Path(words[1]).expanduser() if is_plain else None


def _changed_keys(overrides: list[Override]) -> set[str]:
    return {override.key for override in overrides} - {"run_dir", "nprocs", "resume", "label", "note"}


def left_open(values: Values) -> list[str]:
    return [key for key, word in OPEN.items() if (at := place(values, key))[0][at[1]] == word]


def _required(path: Path) -> Values:
    if not folder.holds_run(path) or not (base := _base(path)):
        raise ConfigError(f"{path}: not a run folder" + ("" if path.exists() else "; it doesn't exist"))
    if fault := folder.config_fault(path):
        warn(f"{WARNING}{fault}, so the checkpoint's config is used")
    return base


def _base(path: Path) -> Values | None:
    """The saved config, with its relative paths and its modules still found from another working directory."""
    if (saved := folder.saved_config(path)) is None:
        if fault := folder.config_fault(path):
            raise ConfigError(f"{fault}, and no checkpoint has a copy")
        return None
    values = with_new_defaults(saved) | {"run_dir": None, "resume": False}
    origin = folder.origin(path)
    if origin != Path.cwd().resolve():
        values["code_dir"] = values["code_dir"] or str(origin)
        for key in (*PATHS, "code_dir"):
            section, last = place(values, key)
            if isinstance(section.get(last), str) and (origin / section[last]).exists():
                section[last] = str(origin / section[last])
    return values
