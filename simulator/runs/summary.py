"""The run folder as its owner keeps it: ready at the start, and with summary.json saying how the run stands."""

import contextlib
import json
import os
import platform
import shlex
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from simulator import __version__
from simulator.errors import Interrupted, RunError, printable, without_secrets
from simulator.notes import WARNING, Notes
from simulator.runs import checkpoints
from simulator.runs.files import Appender, replace_file, writing
from simulator.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    LOG,
    METRICS,
    MODEL,
    PERSONAL,
    RESERVED,
    SUMMARY,
    locked,
    summary_of,
)
from simulator.runs.progress import formatted, headline_scores, say

FORMAT = 1
# Removed when a run ends, which makes room for its summary on a full disk.
SPARE = ".spare"


class RunFolder:
    """`facts` are what the summary says of the run whatever its outcome. `report` is called once it has ended."""

    def __init__(self, path: Path, facts: dict[str, Any], report: Callable[[], None]) -> None:
        self.path, self._facts, self._report = path, facts, report
        self._config = ""

    def begin(self, config: dict[str, Any], done: int) -> None:
        """Make the folder that of a run with `done` complete rounds."""
        self._config = repr(config)
        with writing(self.path):
            patterns = [*(f".{name}.*.partial" for name in (*RESERVED, SPARE)), f"{PERSONAL}/.*.partial"]
            for leftover in (file for pattern in patterns for file in self.path.glob(pattern)):
                leftover.unlink()
        replace_file(self.path / SPARE, os.urandom(2**15))
        # Before the other files, since it is what marks the folder as a run's.
        self._summarize("running", {})
        try:
            replace_file(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            self._rewind(done)
        except RunError as error:
            with contextlib.suppress(RunError):
                self._end(error.status, {"error": str(error)})
            raise

    def _rewind(self, done: int) -> None:
        checkpoints.set_aside_after(self.path / CHECKPOINTS, done)
        rows = {row["round"]: row for row in read_metrics(self.path) if row["round"] <= done}
        replace_file(self.path / METRICS, "".join(f"{json.dumps(row)}\n" for row in rows.values()))
        if len(rows) < done:
            warning = f"{WARNING}{METRICS} has lost {done - len(rows)} of the first {done} rounds"
            say(warning)
            self._log(warning)

    def finish(self, metrics: dict[str, Any]) -> None:
        task = self._facts["task"]
        scores = headline_scores(metrics, task) + formatted(metrics, ["test/loss"])
        scores = scores or formatted(metrics, ["train/loss"])
        result = f"finished {metrics['round']} rounds in {metrics['elapsed']:.1f} s: {', '.join(scores) or 'no scores'}"
        if best := metrics.get("best"):
            result = result.replace("finished", "stopped early after") if metrics["status"] != "finished" else result
            result += f"\nthe saved model and these scores are those of round {best['round']}"
        self._facts["has_model"] = (self.path / MODEL).exists()
        self._end(metrics["status"], metrics)
        self._log(result)
        self._report()
        say("\n".join([*warnings_of(self.path), result, f"results are in {self.path}"]))

    def fail(self, error: RunError) -> None:
        """Record the failure if the disk still allows; the user is shown it either way."""
        message = without_secrets(str(error), self._config)
        with contextlib.suppress(RunError):
            self._end(error.status, {**next(reversed(read_metrics(self.path)), {}), **error.facts, "error": message})
            self._log(f"{error.status}: {message}")
            self._report()
        for line in warnings_of(self.path):
            say(line)
        if isinstance(error, Interrupted) and (saved := checkpoints.committed(self.path / CHECKPOINTS)):
            say(f"{saved[0].name} is saved; continue with: fedstack run_dir={shlex.quote(str(self.path))} resume=true")

    def _end(self, status: str, outcome: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            (self.path / SPARE).unlink()
        self._summarize(status, outcome)

    def _summarize(self, status: str, outcome: dict[str, Any]) -> None:
        versions = {"fedstack": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in ("torch", "numpy")}
        summary = {"format": FORMAT, "status": status, **outcome, **self._facts, "versions": versions}
        summary |= outcome  # Such as the engine that ran, over the one that was planned.
        replace_file(self.path / SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def _log(self, line: str) -> None:
        with contextlib.closing(Appender(self.path / LOG)) as log:
            log.write(printable(f"{line}\n", "\n").encode())


def record_death(path: Path, error: RunError) -> None:
    """For a run whose process has died before it could say so."""
    with contextlib.suppress(RunError):
        if summary_of(path).get("status") == "running":
            with locked(path):
                ending = {"status": error.status, **next(reversed(read_metrics(path)), {}), "error": str(error)}
                replace_file(path / SUMMARY, json.dumps(summary_of(path) | ending, indent=2) + "\n")


def warnings_of(path: Path) -> list[str]:
    """Those of all the starts of a run, each once."""
    try:
        return Notes((path / LOG).read_text("utf-8", "replace").splitlines()).warnings
    except OSError:
        return []


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a run's metrics.jsonl: a killed run may have left part of one."""
    lines, rows = [], []
    with writing(path / METRICS), contextlib.suppress(FileNotFoundError):
        lines = (path / METRICS).read_bytes().splitlines()
    with contextlib.suppress(ValueError):
        # In one piece, the rows share their keys, which saves time and memory.
        rows = json.loads(b"[" + b",".join(lines) + b"]")
    if len(rows) != len(lines):
        rows = []
        for line in lines:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("round"), int)]
