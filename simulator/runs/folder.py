"""The run folder as its owner sees it: claiming it, and saying in summary.json how the run stands."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import platform
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from simulator import __version__
from simulator.errors import ConfigError, RunError
from simulator.runs.files import Appender, replace_file

FORMAT = 1
CONFIG, METRICS, SUMMARY, LOG = "config.yaml", "metrics.jsonl", "summary.json", "run.log"
MODEL, CLIENTS, TENSORBOARD, PROFILE = "model.safetensors", "clients.csv", "tensorboard", "profile"
# A folder that holds any of these is in use, by a run or by the user.
RESERVED = (
    CONFIG,
    METRICS,
    SUMMARY,
    LOG,
    MODEL,
    CLIENTS,
    TENSORBOARD,
    PROFILE,
    "checkpoints",
    "clients",
    "report.html",
)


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


def check_free(path: Path) -> None:
    with _refusing(path):
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise ConfigError(f"run_dir={path}: {nearest} is a file, not a folder")
        if taken := [name for name in RESERVED if os.path.lexists(path / name)]:
            raise ConfigError(
                f"run_dir={path}: already holds {taken[0]}, which is never overwritten. Name a new folder"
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


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"run_dir={path}: can't write there: {error.strerror}") from None


class RunFolder:
    """`facts` are what the summary says of the run whatever its outcome."""

    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self.path, self._facts = path, facts

    def begin(self, config: dict[str, Any]) -> None:
        replace_file(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        self._summarize("running", {})

    def finish(self, metrics: dict[str, Any]) -> None:
        scores = [
            f"{key} {metrics[key]:.4f}" for key in ("test/accuracy", "test/loss", "val/accuracy") if key in metrics
        ]
        if not scores and metrics.get("train/loss") is not None:
            scores = [f"train/loss {metrics['train/loss']:.4f}"]
        result = f"finished {metrics['round']} rounds in {metrics['elapsed']:.1f} s: {', '.join(scores) or 'no scores'}"
        self._summarize("finished", metrics)
        self._log(result)
        print(f"{result}\nresults are in {self.path}", flush=True)

    def fail(self, error: RunError) -> None:
        """Record the failure if the disk still allows; the user is shown it either way."""
        with contextlib.suppress(RunError):
            self._summarize(error.status, {**self._last_metrics(), "error": str(error)})
            self._log(f"{error.status}: {error}")

    def _last_metrics(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, IndexError):
            return dict(json.loads((self.path / METRICS).read_bytes().split(b"\n")[-2]))
        return {}

    def _summarize(self, status: str, outcome: dict[str, Any]) -> None:
        versions = {"fedstack": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in ("torch", "numpy")}
        summary = {"format": FORMAT, "status": status, **outcome, **self._facts, "versions": versions}
        replace_file(self.path / SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def _log(self, line: str) -> None:
        with contextlib.closing(Appender(self.path / LOG)) as log:
            log.write(f"{line}\n".encode(errors="backslashreplace"))
