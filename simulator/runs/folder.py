"""The run folder: its names, what it says of an earlier run, and claiming it for one run at a time."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from simulator.errors import ConfigError, system_errors
from simulator.runs import checkpoints, migrate
from simulator.runs.files import fitting_name
from simulator.runs.yaml_files import checked_yaml

CONFIG, METRICS, SUMMARY, LOG = "config.yaml", "metrics.jsonl", "summary.json", "run.log"
MODEL, SCALING, ENCODING, CLIENTS = "model.safetensors", "scaling.json", "encoding.json", "clients.csv"
CHECKPOINTS, TENSORBOARD, PROFILE, PERSONAL = "checkpoints", "tensorboard", "profile", "clients"
REPORT, SECRET, AUDIT = "report.html", "privacy.secret", "audit"
TRAINED, ADAPTER, MERGED, ANSWERS = "trained.npz", "adapter", "merged", "answers.jsonl"
# A folder that holds any of these is in use, by a run or by the user.
RESERVED = (
    CONFIG,
    METRICS,
    SUMMARY,
    LOG,
    MODEL,
    CLIENTS,
    CHECKPOINTS,
    TENSORBOARD,
    PROFILE,
    SCALING,
    ENCODING,
    PERSONAL,
    REPORT,
    TRAINED,
    SECRET,
    ADAPTER,
    MERGED,
    ANSWERS,
)
FINISHED = ("finished", "stopped_early")
STALE = ".stale-"
"""How the name of a folder that was set aside begins. Reports and globs pass over it."""


def new_folder(label: str) -> Path:
    """A folder under runs/ that no other run can get."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}_{attempt}")
        with _refusing(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


def set_aside(path: Path) -> Path:
    """Rename a run's folder, to make room for a new run. It stays at its depth, so that its relative paths hold."""
    names = (path.with_name(fitting_name(f"{STALE}{number}-{path.name}")) for number in itertools.count(1))
    with locked(path), _refusing(path):
        return path.rename(next(name for name in names if not os.path.lexists(name)))


def holds_run(path: Path) -> bool:
    return "fedstack" in summary_of(path).get("versions", ()) or bool(checkpoints.committed(path / CHECKPOINTS))


def saved_config(path: Path) -> dict[str, Any] | None:
    """From config.yaml or, if that is lost or cut short, from a checkpoint."""
    return config_and_fault(path)[0]


def config_and_fault(path: Path) -> tuple[dict[str, Any] | None, str | None]:
    """The saved config, and what is wrong with config.yaml."""
    kept = None
    for each in checkpoints.committed(path / CHECKPOINTS):
        with contextlib.suppress(checkpoints.Damaged):
            kept = kept or checkpoints.Checkpoint.read(each).manifest["config"]
    config, fault = _own_config(path)
    return config if config and config.keys() >= (kept or {}).keys() else kept, fault


def config_fault(path: Path) -> str | None:
    """What is wrong with a run's config.yaml, if it has one."""
    return _own_config(path)[1]


def _own_config(path: Path) -> tuple[dict[str, Any] | None, str | None]:
    try:
        return _read_config(path / CONFIG), None
    except ConfigError as error:
        return None, str(error) if (path / CONFIG).exists() else None


def _read_config(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        config = yaml.safe_load(checked_yaml(file))
        # Every version writes this key last. Without it, defaults would silently stand in for what is lost.
        if isinstance(config, dict) and isinstance(config.get("profile"), bool):
            return config
    raise ConfigError(f"{file} is cut short or garbled")


def lacks_model(path: Path) -> bool:
    """Whether a run that has finished has lost its model."""
    return not (path / MODEL).exists() and migrate.had_model(summary_of(path), saved_config(path) or {})


def no_run(path: Path) -> ConfigError:
    return ConfigError(f"resume=true: {path} holds no run, so there is no checkpoint. resume=auto would start one")


def has_finished(path: Path) -> bool:
    return summary_of(path).get("status") in FINISHED or (path / MODEL).exists()


def start_here(path: Path, automatic: list[str]) -> dict[str, Any]:
    """What later commands need to know of a run's first start: where it was, and which settings it left open."""
    return {"directory": os.path.relpath(Path.cwd().resolve(), path.resolve()), "automatic": automatic}


def start_of(path: Path) -> dict[str, Any]:
    return dict(summary_of(path).get("start", {}))


def origin(path: Path) -> Path:
    """The working directory of the run's first start."""
    return (path.resolve() / start_of(path).get("directory", Path.cwd())).resolve()


def summary_of(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(summary := json.loads((path / SUMMARY).read_bytes()), dict):
            return summary
    return {}


def check_free(path: Path) -> None:
    with _refusing(path):
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise ConfigError(f"run_dir={path}: {nearest} is a file, not a folder")
        if taken := [name for name in RESERVED if os.path.lexists(path / name)]:
            advice = (
                "Continue that run with resume=true, or a sweep with resume=auto, or name"
                if holds_run(path)
                else "Name"
            )
            raise ConfigError(
                f"run_dir={path}: already holds {taken[0]}, which is never overwritten. {advice} a new folder"
            )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs out. The system drops the lock when this process ends, however it ends."""
    with _refusing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("ab")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks; the run goes on without.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise ConfigError(f"run_dir={path}: another run is using this folder right now") from None
        yield


def _refusing(path: Path) -> contextlib.AbstractContextManager[None]:
    return system_errors(f"run_dir={path}: can't write there", kind=ConfigError)
