"""What is timed: FedAvg in fp32 over 1,000 clients, with one local epoch, batch 10 and plain SGD."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CLIENTS, BATCH, LR = 1000, 10, 0.05
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Arrays = dict[str, np.ndarray]


def fashion_mnist_overrides() -> list[str]:
    """Debian's copy if it is installed, else the download."""
    return ["data=fashion_mnist", *[f"data.path={DEBIAN_FASHION_MNIST}"] * DEBIAN_FASHION_MNIST.exists()]


def fashion_mnist() -> Arrays:
    from simulator.cli.main import configure

    splits = configure(fashion_mnist_overrides())["job"].data.read().splits
    train, test = splits["train"][np.random.default_rng(0).permutation(60_000)], splits["test"]
    arrays = {"x": train.x / np.float32(255), "y": train.y, "client": np.arange(CLIENTS).repeat(60)}
    return arrays | {"x_test": test.x / np.float32(255), "y_test": test.y}


def gaussian(sizes: np.ndarray, features: int) -> Arrays:
    """Gaussian features, labelled by one linear model."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sizes.sum() + 2000, features), np.float32)
    return _split(x, (x @ rng.standard_normal((features, 10), np.float32)).argmax(1), sizes)


def ragged() -> Arrays:
    return gaussian(np.random.default_rng(1).lognormal(3.5, 0.8, CLIENTS).clip(5, 500).astype(int), 60)


def pictures() -> Arrays:
    """Images of CIFAR's shape: noise on a coarse pattern for each class."""
    rng, sizes = np.random.default_rng(0), np.full(CLIENTS, 50)
    y = rng.integers(10, size=sizes.sum() + 500)
    patterns = rng.standard_normal((10, 3, 2, 2), np.float32).repeat(16, 2).repeat(16, 3)
    return _split(rng.standard_normal((len(y), 3, 32, 32), np.float32) + patterns[y], y, sizes)


def _split(x: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> Arrays:
    n = sizes.sum()
    return {"x": x[:n], "y": y[:n], "client": np.arange(len(sizes)).repeat(sizes), "x_test": x[n:], "y_test": y[n:]}


def untimed_rounds(turn: int) -> int:
    """The first round, and one turn at each end: to warm up, and because the last round also evaluates."""
    return 1 + 2 * turn


@dataclass(frozen=True)
class Workload:
    data: Callable[[], Arrays]
    network: str
    cohort: int
    turn: int
    """Rounds in one timed turn."""
    turns: int

    @property
    def rounds(self) -> int:
        return untimed_rounds(self.turn) + self.turn * self.turns


WORKLOADS = {
    "mlp": Workload(fashion_mnist, "Mlp", 100, 10, 15),
    "cnn": Workload(fashion_mnist, "LeNet", 50, 3, 15),
    "ragged": Workload(ragged, "Logistic", 200, 10, 15),
    "resnet": Workload(pictures, "ResNet18", 4, 1, 6),
    "cifar": Workload(pictures, "TwoConvolutions", 50, 1, 8),
}
