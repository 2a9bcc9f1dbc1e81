"""Running contenders as a user would, and measuring them from outside.

A shared machine's speed drifts from second to second. So the contenders run side by side and take turns: each is
paused while another does a few rounds, and a ratio compares turns that are next to each other.

On a CPU they are paused by signals. A GPU's rounds are too short for that, so there they stop themselves: see gate.py.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import networks
import numpy as np
import psutil
import safetensors.torch
import torch
from gate import STOPPED
from workloads import BATCH, LR, Assignment

HERE = Path(__file__).resolve().parent
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


class Failed(SystemExit):
    """A contender ended before it should have."""


class Running:
    """A command that prints `first` as its first round ends, and "finished ... test/accuracy A" at the end."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack, first: str) -> None:
        self._command, self._output = command, ""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        started = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._process = stack.enter_context(psutil.Popen(command, cwd=folder, env=environment(), **pipes))
        self._family = [self._process]
        stack.callback(self._each, "kill")
        self._read(first)
        self.first_round = time.perf_counter() - started
        """Seconds from the command to the end of its first round."""
        self._family += self._process.children(recursive=True)
        self.seconds: list[float] = []
        """A round's mean time in each turn."""
        self.accuracy = float("nan")

    def _await_end(self) -> None:
        self.accuracy = float([*re.findall(r"/accuracy ([\d.]+)", self._read("finished")), "nan"][0])
        self._process.communicate()

    def _read(self, start: str) -> str:
        for line in self._process.stdout:
            self._output = self._output[-4000:] + line
            if line.startswith(start):
                return line
        raise Failed(f"{' '.join(self._command)} failed:\n{self._output}")

    def _each(self, action: str) -> None:
        for process in reversed(self._family):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()


class Gated(Running):
    """A contender that stops at a `Gate` after its first round and after each turn."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        super().__init__(command, stack, STOPPED)
        self.memory: list[dict[str, float]] = []
        """After each turn: megabytes of the device's memory, by kind. Each is empty on a CPU."""

    def take_turn(self) -> None:
        self._tell("turn")
        report = json.loads(self._read(STOPPED).removeprefix(STOPPED))
        self.seconds.append(report["seconds"])
        self.memory.append(report["memory"])

    def finish(self) -> None:
        self._tell("finish")
        self._await_end()

    def _tell(self, word: str) -> None:
        # Unbuffered, so that a contender that has died is reported by the next read and not when the pipe closes.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{word}\n".encode())


class Contender(Running):
    """A contender that prints "round N/..." as each round ends, and is paused by signals."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        super().__init__(command, stack, "round 1/")
        self._each("suspend")
        self._rounds = 1
        self.megabytes: list[float] = []
        """After each turn: the memory of all its processes, with shared pages counted once."""
        self.peak = float("nan")

    def take_turn(self, rounds: int) -> None:
        self._rounds += rounds
        started = time.perf_counter()
        self._each("resume")
        self._read(f"round {self._rounds}/")
        self._each("suspend")
        self.seconds.append((time.perf_counter() - started) / rounds)
        self.megabytes.append(sum(process.memory_full_info().pss for process in self._family) / 1e6)

    def finish(self) -> None:
        # An upper bound: it adds what each process has ever held beyond its present size, as if all peaked at once.
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self._family]
        sizes = np.array([re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status) for status in statuses], float)
        self.peak = self.megabytes[-1] + (sizes[:, 0] - sizes[:, 1]).sum() * 1024 / 1e6
        self._each("resume")
        self._await_end()


def race(commands: dict[str, list[str]], turn: int, turns: int) -> dict[str, Contender]:
    """Each command must run for `untimed_rounds(turn) + turn * turns` rounds."""
    with contextlib.ExitStack() as stack:
        contenders = {name: Contender(command, stack) for name, command in commands.items()}
        for _ in range(1 + turns):
            for contender in contenders.values():
                contender.take_turn(turn)
        for contender in contenders.values():
            del contender.seconds[0]
            contender.finish()
    return contenders


def ratio(slow: Running, fast: Running) -> str:
    """The median over turns, and the quartiles."""
    low, median, high = np.percentile(np.divide(slow.seconds, fast.seconds), [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def row(widths: tuple[int, ...], *cells: str) -> None:
    print("".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), flush=True)


def environment() -> dict[str, str]:
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join([str(HERE), *inherited])}


def run_alone(command: list[str], run_dir: Path) -> None:
    """Run a fedstack command to its end, and show its output only if it fails."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ended = subprocess.run([*command, f"run_dir={run_dir}"], cwd=run_dir.parent, env=environment(), **pipes)
    if ended.returncode:
        raise Failed(f"{' '.join(command)} failed:\n{ended.stdout[-4000:]}")


def save_first_weights(network: str, folder: Path) -> str:
    torch.manual_seed(0)
    path = str(folder / f"{network}.safetensors")
    weights = getattr(networks, network)().state_dict()
    safetensors.torch.save_file(weights, path)
    np.savez(f"{path}.npz", **weights)  # The rivals' environments need not have safetensors.
    return path


def fedstack(*overrides: str) -> list[str]:
    return [sys.executable, "-m", "launch", f"local.batch_size={BATCH}", f"local.lr={LR}", "eval.every=0", *overrides]


def own_model(network: str, data: Path | str) -> list[str]:
    return ["model=custom", f"model._target_=networks.{network}", "data=npz", f"data.path={data}", "partition=natural"]


def ours(assignment: Assignment, *overrides: str) -> list[str]:
    given = [*own_model(assignment.network, assignment.data), f"init_weights={assignment.weights}"]
    given += [f"clients_per_round={assignment.cohort}", f"rounds={assignment.rounds}"]
    given += [f"local.batch_size={assignment.batch}", f"eval.every={int(assignment.scores)}"]
    given += [f"local.optimizer={assignment.optimizer}", f"local.lr={assignment.lr}"]
    given += [f"local.momentum={assignment.momentum}", f"local.weight_decay={assignment.weight_decay}"]
    given += [f"algorithm={assignment.algorithm}"] * (not assignment.mu) + [f"local.clip={assignment.clip or 'null'}"]
    if assignment.mu:
        given += ["algorithm=fedprox", f"algorithm.mu={assignment.mu}"]
    if assignment.turn:
        given += ["callbacks.gate._target_=torch_gate.Callback", f"callbacks.gate.turn={assignment.turn}"]
    return fedstack(*given, *overrides)


def under_torchrun(python: str, script: str, ranks: int, assignment: Assignment) -> list[str]:
    return [python, *TORCHRUN, f"--nproc-per-node={ranks}", str(HERE / script), assignment.argument()]
