"""What the tests of sweeps share: small jobs, and parts that leave traces or misbehave in other processes."""

import os
import signal
from pathlib import Path

import numpy as np

SMALL = (
    "device=cpu data=custom data._target_=sweeping.blobs partition.clients=6 clients_per_round=4 pack_size=2 "
    "local.batch_size=4 rounds=3"
)


def blobs():
    """Two classes. Each reading adds a line to the file `reads`, if the working directory has one."""
    if os.path.exists("reads"):
        with open("reads", "a") as file:
            print(os.getpid(), file=file)
    y = np.arange(120) % 2
    return (np.random.default_rng(0).normal(size=(120, 6)) + y[:, None] - 0.5).astype(np.float32), y


class Mishap:
    """A callback that ends its run after round 2, or signals its process. It does so only once in a folder."""

    def __init__(self, how):
        self._how = how

    def on_start(self, config, run_dir):
        self._mark = Path(run_dir) / "mishap"
        if node := os.environ.get("GROUP_RANK"):
            self._mark.with_name("node").write_text(node)

    def on_round(self, metrics):
        if metrics["round"] == 2 and self._how != "none" and not self._mark.exists():
            self._mark.touch()
            if self._how == "raise":
                raise ZeroDivisionError("the callback's own fault")
            os.kill(os.getpid(), signal.Signals[self._how])


def mishaps(*kinds):
    return f"callbacks.m._target_=sweeping.Mishap callbacks.m.how={','.join(kinds)}"


def jobs_in(folder):
    return sorted(str(file.parent.relative_to(folder)) for file in folder.rglob("summary.json"))
