"""What is timed: by default FedAvg in fp32, with one local epoch and plain SGD."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

CLIENTS, BATCH, LR = 1000, 10, 0.05
SILOS = (2900, 7900, 4100, 5600, 3300, 6400, 4800, 5200, 3700, 6100)
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Arrays = dict[str, np.ndarray]
Sizes = tuple[int, ...]


def fashion_mnist_overrides() -> list[str]:
    """Debian's copy if it is installed, else the download."""
    return ["data=fashion_mnist", *[f"data.path={DEBIAN_FASHION_MNIST}"] * DEBIAN_FASHION_MNIST.exists()]


def fashion_mnist() -> Arrays:
    from simulator.cli.main import configure

    splits = configure(fashion_mnist_overrides())["job"].data.read().splits
    train, test = splits["train"][np.random.default_rng(0).permutation(60_000)], splits["test"]
    arrays = {"x": train.x / np.float32(255), "y": train.y, "client": np.arange(CLIENTS).repeat(60)}
    return arrays | {"x_test": test.x / np.float32(255), "y_test": test.y}


def few_fashion_clients() -> Arrays:
    return {name: array if name.endswith("_test") else array[:6000] for name, array in fashion_mnist().items()}


def gaussian(sizes: np.ndarray, features: int) -> Arrays:
    """Gaussian features, labelled by one linear model."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sizes.sum() + 2000, features), np.float32)
    return _split(x, (x @ rng.standard_normal((features, 10), np.float32)).argmax(1), sizes)


def ragged() -> Arrays:
    return gaussian(np.random.default_rng(1).lognormal(3.5, 0.8, CLIENTS).clip(5, 500).astype(int), 60)


def pictures(sizes: Sizes = (50,) * CLIENTS, tests: int = 500, channels: int = 3, side: int = 32) -> Arrays:
    """Noise on a coarse pattern for each class, by default of CIFAR's shape."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=sum(sizes) + tests)
    patterns = rng.standard_normal((10, channels, 2, 2), np.float32).repeat(side // 2, 2).repeat(side // 2, 3)
    return _split(rng.standard_normal((len(y), channels, side, side), np.float32) + patterns[y], y, np.array(sizes))


def grey_pictures(sizes: Sizes, tests: int) -> Arrays:
    return pictures(sizes, tests, channels=1, side=28)


def characters(sizes: Sizes, tests: int) -> Arrays:
    """Lines of 80 random characters out of 80, of which the last three give the class away."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=sum(sizes) + tests)
    lines = np.column_stack([rng.integers(80, size=(len(y), 77)), y, y, y])
    return _split(lines.astype(np.float32), y, np.array(sizes))


def words(vocabulary: int) -> Arrays:
    """Texts of 20 words drawn by Zipf's law, of which the last three give the class away."""
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, vocabulary - 9)
    y = rng.integers(10, size=60 * CLIENTS + 500)
    drawn = 10 + rng.choice(len(chances), (len(y), 17), p=chances / chances.sum())
    return _split(np.column_stack([drawn, y, y, y]).astype(np.float32), y, np.full(CLIENTS, 60))


def common_words() -> Arrays:
    return words(1000)


def rare_words() -> Arrays:
    return words(40_000)


def short_silos() -> Arrays:
    return pictures(tuple(size // 10 for size in SILOS))


def lines() -> Arrays:
    return characters((50,) * 200, 500)


def _split(x: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> Arrays:
    n = sizes.sum()
    return {"x": x[:n], "y": y[:n], "client": np.arange(len(sizes)).repeat(sizes), "x_test": x[n:], "y_test": y[n:]}


def untimed_rounds(turn: int) -> int:
    """The first round, and one turn at each end: to warm up, and because the last round also evaluates."""
    return 1 + 2 * turn


def all_rounds(turn: int, turns: int) -> int:
    return untimed_rounds(turn) + turn * turns


@dataclass(frozen=True)
class Assignment:
    """What a contender is to train. A rival's script gets it as its one argument."""

    network: str
    data: str
    weights: str
    cohort: int
    rounds: int
    batch: int = BATCH
    turn: int | None = None
    """The rounds between two stops at the gate; None for a contender that is paused by signals."""
    scores: bool = False
    """Whether the global model is scored on the test set after every round."""
    optimizer: str = "sgd"
    lr: float = LR
    momentum: float = 0.0
    weight_decay: float = 0.0
    mu: float = 0.0
    """FedProx's."""
    clip: float | None = None
    """Of each step's gradient."""
    algorithm: str = "fedavg"
    """Or `scaffold`. Beside any other, pfl runs FedAvg, which is no more work."""

    def first_weights(self) -> Arrays:
        return dict(np.load(f"{self.weights}.npz"))

    def argument(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def given(cls) -> "Assignment":
        return cls(**json.loads(sys.argv[1]))


@dataclass(frozen=True)
class Workload:
    data: Callable[[], Arrays]
    network: str
    cohort: int
    turn: int
    """Rounds in one timed turn."""
    turns: int
    settings: dict[str, Any] = field(default_factory=dict)
    """Of its `Assignment`."""

    @property
    def rounds(self) -> int:
        return all_rounds(self.turn, self.turns)


WORKLOADS = {
    "dropout": Workload(fashion_mnist, "MlpWithDropout", 100, 6, 9),
    "adam": Workload(fashion_mnist, "Mlp", 100, 6, 9, {"optimizer": "adam", "lr": 0.001}),
    "cnn4": Workload(fashion_mnist, "Cnn4", 20, 3, 9),
    "emnist": Workload(fashion_mnist, "EmnistCnn", 10, 3, 9),
    "resnet8": Workload(fashion_mnist, "ResNet8", 10, 3, 9),
    "encoder": Workload(common_words, "Encoder", 20, 2, 9),
    "probe": Workload(few_fashion_clients, "Probe", 50, 3, 9),
    "table": Workload(rare_words, "Table", 50, 2, 9),
    "mlp": Workload(fashion_mnist, "Mlp", 100, 15, 9),
    "cnn": Workload(fashion_mnist, "LeNet", 50, 4, 9),
    "silo": Workload(short_silos, "ColourLeNet", 10, 3, 9, {"batch": 64}),
    "ragged": Workload(ragged, "Logistic", 200, 20, 9),
    "lstm": Workload(lines, "CharLstm", 10, 1, 6),
    "resnet": Workload(pictures, "ResNet18", 4, 1, 6),
    "cifar": Workload(pictures, "TwoConvolutions", 50, 1, 8),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "eval": {"scores": True},
    "momentum": {"momentum": 0.9, "weight_decay": 5e-4},
    "fedprox": {"mu": 0.1},
    "clip": {"clip": 5.0},
    "scaffold": {"algorithm": "scaffold"},
    "fedlc": {"algorithm": "fedlc"},
}
WORKLOADS |= {
    f"{name}+{variant}": replace(WORKLOADS[name], settings=settings)
    for name, count in {"mlp": 3, "cnn": 3, "emnist": 1, "cnn4": len(VARIANTS)}.items()
    for variant, settings in list(VARIANTS.items())[:count]
}
NEIGHBOURS = {
    f"{name}.{letter}": replace(WORKLOADS[name], network=f"{network}{letter.upper()}", turns=5)
    for network in ("Dropout", "Adam", "Cnn4", "Emnist", "ResNet8", "Encoder", "Probe", "Table")
    for name, letter in ((network.lower(), "a"), (network.lower(), "b"))
}
WORKLOADS |= NEIGHBOURS


@dataclass(frozen=True)
class GpuWorkload:
    data: Callable[[Sizes, int], Arrays]
    network: str
    sizes: Sizes
    cohort: int
    batch: int
    turn: int
    """Rounds in one turn of fedstack or JAX."""
    pfl_turn: int
    tests: int = 500

    def arrays(self) -> Arrays:
        return self.data(self.sizes, self.tests)

    def small(self) -> "GpuWorkload":
        """The same model on a few unequal clients, for trying the scripts on a CPU."""
        return replace(self, sizes=(3, 8, 6, 7), cohort=2, batch=4, turn=2, pfl_turn=1, tests=20)


GPU_WORKLOADS = {
    "mlp": GpuWorkload(grey_pictures, "Mlp", (60,) * 1000, cohort=100, batch=10, turn=100, pfl_turn=2),
    "cnn": GpuWorkload(grey_pictures, "LeNet", (60,) * 1000, cohort=50, batch=10, turn=40, pfl_turn=2),
    "cifar": GpuWorkload(pictures, "TwoConvolutions", (50,) * 1000, cohort=50, batch=10, turn=10, pfl_turn=2),
    "silo": GpuWorkload(pictures, "ColourLeNet", SILOS, cohort=10, batch=64, turn=4, pfl_turn=1),
    "lstm": GpuWorkload(characters, "CharLstm", (50,) * 200, cohort=10, batch=10, turn=6, pfl_turn=2),
    "resnet": GpuWorkload(pictures, "ResNet18", (100,) * 100, cohort=10, batch=20, turn=3, pfl_turn=1),
}
