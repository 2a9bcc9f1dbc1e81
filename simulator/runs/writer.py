"""What rank 0 writes into the run folder, round by round and at the end."""

import contextlib
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from simulator.data.description import Description
from simulator.data.federated import FederatedData
from simulator.engine.weights import Weights
from simulator.errors import printable
from simulator.evaluation.scored import ByClient
from simulator.federation.stats import CLOCK
from simulator.notes import WARNING
from simulator.runs import folder
from simulator.runs.files import Appender, as_csv, replace_file, writing
from simulator.runs.progress import Progress, round_line, say
from simulator.runs.trained import model_file

Metrics = dict[str, Any]
EMPTY_ROUNDS = 5  # So many in a row get a warning.


class RunWriter(contextlib.ExitStack):
    def __init__(self, path: Path, rounds: int, done: int, introduction: list[str], task: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__()
        self._task = task
        self._path, self._rounds, self._empty, self._has_warned = path, rounds, 0, False
        self._log = self.enter_context(contextlib.closing(Appender(path / folder.LOG)))
        self._metrics = self.enter_context(contextlib.closing(Appender(path / folder.METRICS)))
        self._writing_events = writing(path / folder.TENSORBOARD)
        # TensorBoard forgets what a killed run wrote after its last checkpoint.
        events = self._writing_events(SummaryWriter)(path.resolve() / folder.TENSORBOARD, "", done + 1, flush_secs=2)
        self._events: Any = events.file_writer
        self.callback(self._writing_events(events.close))
        self._noted: set[str] = set()
        for line in introduction:
            self._note(line)
        self._progress = self.enter_context(Progress(rounds, done, task))

    def round(self, metrics: Metrics) -> None:
        self._metrics.write(f"{json.dumps(metrics, allow_nan=False)}\n".encode())
        scalars = [{"tag": tag, "simple_value": v} for tag, v in metrics.items() if "/" in tag and v is not None]
        self._writing_events(self._events.add_summary)(Summary(value=scalars), metrics["round"])
        self._log.write(f"{round_line(metrics, self._rounds, self._task)}\n".encode())
        self._progress.show(metrics)
        self._empty = self._empty + 1 if CLOCK in metrics and not metrics["train/clients"] else 0
        if self._empty == min(EMPTY_ROUNDS, self._rounds) and not self._has_warned:
            self._has_warned = True
            self._note(f"{WARNING}no client has reported for {self._empty} rounds; see the system.* settings")

    def notes(self, lines: Iterable[str]) -> None:
        """Log those that are new."""
        for line in lines:
            if line not in self._noted:
                self._note(line)

    def _note(self, line: str) -> None:
        self._noted.add(line)
        say(printable(line))
        self._log.write(f"{printable(line)}\n".encode())

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the metrics that it follows."""
        self._metrics.sync()

    def results(self, weights: Weights | None, data: FederatedData, scores: ByClient, attackers: np.ndarray) -> None:
        if weights is not None:
            # Each name of a tied tensor gets a copy, so that the file loads strictly.
            tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}
            replace_file(self._path / folder.MODEL, model_file(tensors, Description.of(data)))
        if scaling := data.plain_scaling():
            replace_file(self._path / folder.SCALING, json.dumps(scaling) + "\n")
        if data.encoding:
            replace_file(self._path / folder.ENCODING, json.dumps(data.encoding, indent=1) + "\n")
        replace_file(self._path / folder.CLIENTS, _client_table(data, scores, attackers))


def _client_table(data: FederatedData, scores: ByClient, attackers: np.ndarray) -> str:
    columns = {"client": data.names, "train/samples": np.diff(data.offsets)}
    for name, clients in {"unseen": data.unseen, "attacker": attackers}.items():
        if len(clients):
            columns[name] = np.isin(np.arange(data.clients), clients).astype(int)
    for name, split in data.held_out.items():
        columns[f"{name}/samples"] = np.bincount(split.owner[split.owner >= 0], minlength=data.clients)
    for name, (clients, values) in scores.items():
        columns[name] = np.full(data.clients, "", object)
        columns[name][clients] = values
    return as_csv(itertools.chain([columns], zip(*columns.values(), strict=True)))
