"""Run folders as reports read them. Nothing here writes to one."""

import contextlib
import csv
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simulator.config.compose import with_new_defaults
from simulator.errors import ConfigError, naming
from simulator.federation.stats import CLOCK
from simulator.runs import folder
from simulator.runs.faults import Fault, fault_of
from simulator.runs.summary import FORMAT, read_metrics

SEEDS = ("seed", "partition.seed", "data.seed")
BYTES = "bytes"
"""Stands for `bytes/up` and `bytes/down` together, in a run with clients."""


class Log:
    """A run's metrics.jsonl, which is read once, when it is first needed."""

    def __init__(self, path: Path) -> None:
        self._path, self._columns = path, dict[str, dict[int, float]]()

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        rows = sorted({row["round"]: row for row in read_metrics(self._path)}.values(), key=lambda row: row["round"])
        for row in rows:
            sent = (number(row.get("bytes/up")) or 0) + (number(row.get("bytes/down")) or 0)
            row[BYTES] = sent if CLOCK in row else None
        return rows

    def column(self, name: str) -> dict[int, float]:
        """By round, wherever it is a number."""
        if name not in self._columns:
            self._columns[name] = {row["round"]: row[name] for row in self.rows if number(row.get(name)) is not None}
        return self._columns[name]


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]
    """The config by dotted keys. A choice stands under its group's name."""
    summary: dict[str, Any]
    log: Log
    fault: str | None
    """What is wrong with its config.yaml."""
    wrong: Fault | None
    """What an earlier release did wrongly in it."""
    other_scores: dict[str, float] | None = None
    """Those of other rounds, if they are to stand for the run."""

    @classmethod
    def read(cls, path: Path) -> "Run":
        summary = folder.summary_of(path)
        if not isinstance(version := summary.get("format", FORMAT), int) or version > FORMAT:
            raise ConfigError(f"{path}: has format {version}, which needs a newer fedstack")
        config, fault = folder.config_and_fault(path)
        with naming(path):
            config = config and with_new_defaults(config)
        # Objects that were given to `simulator.run` all have the same name in a config.
        objects = summary["objects"] if isinstance(summary.get("objects"), dict) else {}
        settings = {key: objects.get(v, v) if isinstance(v, str) else v for key, v in flattened(config or {})}
        return cls(path, settings, summary, Log(path), fault, fault_of(path, config, summary) if config else None)

    @property
    def has_finished(self) -> bool:
        return self.summary.get("status") in folder.FINISHED

    @property
    def status(self) -> str:
        """A run that says it is running may have been killed."""
        status = str(self.summary.get("status", "running"))
        return "unfinished" if status == "running" else status.replace("_", " ")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self.log.rows

    @property
    def rounds_done(self) -> int:
        logged = self.metrics[-1]["round"] if self.metrics else 0
        return int(number(self.summary.get("round")) or logged) if self.has_finished else logged

    @functools.cached_property
    def unbroken_rounds(self) -> int:
        """How many rounds metrics.jsonl has, from the first on, before one is missing."""
        rounds = {row["round"] for row in self.metrics}
        return next(done for done in itertools.count() if done + 1 not in rounds)

    @property
    def has_lost_metrics(self) -> bool:
        return self.unbroken_rounds < self.rounds_done

    @property
    def code(self) -> dict[str, str]:
        """The hashes of the user's classes and functions. Runs of the first release have none."""
        code = self.summary.get("code")
        return {name: str(hashes) for name, hashes in code.items()} if isinstance(code, dict) else {}

    @property
    def states(self) -> dict[str, dict[str, Any]]:
        """Of the objects that were given to `simulator.run`."""
        return dict(self.summary.get("states", {}))

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        """Those of the saved model: the last round's, or under early stopping those of the round that was best."""
        best = self.summary.get("best")
        saved = self.summary | (best if isinstance(best, dict) else {})
        return scores_in(saved) if self.other_scores is None else self.other_scores

    @property
    def seeds(self) -> tuple[Any, ...]:
        """Runs with the same seeds draw the same split, cohorts and batches."""
        seed = self.settings.get("seed")
        return tuple(seed if (own := self.settings.get(key)) is None else own for key in SEEDS)

    def curve(self, metric: str, against: str = "round") -> dict[int, tuple[float, float]]:
        """By round, wherever both are defined."""
        xs, ys = self.log.column(against), self.log.column(metric)
        return {key: (xs[key], y) for key, y in ys.items() if key in xs}

    def by_client(self, column: str) -> np.ndarray:
        """A column of clients.csv, without the clients for which it is empty."""
        table = self.path / folder.CLIENTS
        with table.open(encoding="utf-8", newline="") as file, contextlib.ExitStack() as stack:
            stack.callback(csv.field_size_limit, csv.field_size_limit(table.stat().st_size))  # A name has no limit.
            header = next(rows := csv.reader(file))
            place = header.index(column) if column in header else None
            return np.array([] if place is None else [float(row[place]) for row in rows if row[place]])


def number(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def scores_in(values: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in values.items() if "/" in key and number(value) is not None}


def find_runs(given: Sequence[Path]) -> list[Path]:
    """The run folders at or anywhere under these, each once."""
    found: dict[Path, Path] = {}
    for root in given:
        if not (runs := list(_under(root, set()))):
            raise ConfigError(f"{root}: {'holds no run' if root.is_dir() else 'no such folder'}")
        for path in runs:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _under(root: Path, seen: set[Path]) -> Iterator[Path]:
    for name, folders, files in os.walk(root, followlinks=True):
        path = Path(name)
        is_new, is_run = path.resolve() not in seen, folder.holds_run(path) or {folder.CONFIG, folder.LOG} <= set(files)
        seen.add(path.resolve())
        inner = (each for each in folders if not each.startswith(folder.STALE))
        folders[:] = sorted(each for each in inner if is_new and not (is_run and each in folder.RESERVED))
        if is_new and is_run:
            yield path


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix[:-1] if key == "name" and prefix.count(".") == 1 else f"{prefix}{key}", value
