"""Running contenders as a user would, and measuring them from outside.

A shared machine's speed drifts from second to second. So the contenders run side by side and take turns: each is
paused while another does a few rounds, and a ratio compares turns that are next to each other.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from workloads import BATCH, LR

HERE = Path(__file__).resolve().parent
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


class Contender:
    """A command that prints "round N/..." as each round ends, and "finished ... test/accuracy A" at the end."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        self._command, self._output = command, ""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE)}
        started = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._process = stack.enter_context(psutil.Popen(command, cwd=folder, env=environment, **pipes))
        self._family = [self._process]
        stack.callback(self._each, "kill")
        self._read("round 1/")
        self.first_round = time.perf_counter() - started
        """Seconds from the command to the end of its first round."""
        self._family += self._process.children(recursive=True)
        self._each("suspend")
        self._rounds = 1
        self.seconds: list[float] = []
        """A round's mean time in each turn."""
        self.megabytes: list[float] = []
        """After each turn: the memory of all its processes, with shared pages counted once."""
        self.peak = self.accuracy = float("nan")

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
        self.accuracy = float(re.findall(r"test/accuracy ([\d.]+)", self._read("finished"))[0])
        self._process.communicate()

    def _read(self, start: str) -> str:
        for line in self._process.stdout:
            self._output = self._output[-4000:] + line
            if line.startswith(start):
                return line
        sys.exit(f"{' '.join(self._command)} failed:\n{self._output}")

    def _each(self, action: str) -> None:
        for process in reversed(self._family):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()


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


def ratio(slow: Contender, fast: Contender) -> str:
    """The median over turns, and the quartiles."""
    low, median, high = np.percentile(np.divide(slow.seconds, fast.seconds), [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def fedstack(*overrides: str) -> list[str]:
    return [sys.executable, "-m", "launch", f"local.batch_size={BATCH}", f"local.lr={LR}", "eval.every=0", *overrides]


def own_model(network: str, data: Path) -> list[str]:
    return ["model=custom", f"model._target_=networks.{network}", "data=npz", f"data.path={data}", "partition=natural"]
