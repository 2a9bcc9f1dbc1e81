import contextlib
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import yaml
from hypothesis import settings

from simulator.cli.commands import train
from simulator.cli.launching import Spawning
from simulator.cli.main import configure
from simulator.runtime.spawn import LocalRanks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@dataclass
class Run:
    """A run folder, read as a user would."""

    path: Path

    @property
    def model_bytes(self):
        return (self.path / "model.safetensors").read_bytes()

    @property
    def weights(self):
        return safetensors.torch.load(self.model_bytes)

    @property
    def metrics(self):
        lines = (self.path / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_text())

    @property
    def log(self):
        return (self.path / "run.log").read_text()

    @property
    def outcome(self):
        """All that must have the same bits wherever and however the run went."""
        timeless = [{k: v for k, v in row.items() if k != "elapsed" and "time/" not in k} for row in self.metrics]
        return self.model_bytes, timeless, (self.path / "clients.csv").read_text()


@pytest.fixture(scope="session")
def ranks():
    """One group of real processes for each size, shared by all tests."""
    with contextlib.ExitStack() as stack:
        yield {size: stack.enter_context(LocalRanks()) for size in (1, 2, 3)}


@pytest.fixture
def run(ranks, tmp_path):
    """Run overrides, given as one or more strings, as the command would."""
    numbers = itertools.count()

    def run(*overrides, nprocs=1, folder=None):
        path = folder or tmp_path / f"run{next(numbers)}"
        arguments = ["device=cpu", *" ".join(overrides).split(), f"nprocs={nprocs}", f"run_dir={path}"]
        train(Spawning(ranks[nprocs]), *configure(arguments).values())
        return Run(path)

    return run


@pytest.fixture
def npz(tmp_path):
    """Save arrays, and give the overrides that read them."""
    numbers = itertools.count()

    def npz(**arrays):
        path = tmp_path / f"data{next(numbers)}.npz"
        np.savez(path, **arrays)
        return f"data=npz data.path={path} data.test_fraction=0" + " partition=natural" * ("client" in arrays)

    return npz


def config_of(overrides=""):
    return configure(overrides.split())["job"]


def clients_of(sizes, shape=(6,), classes=3, seed=0):
    """Arrays for an npz file with clients of these sizes, whose rows are interleaved."""
    rng = np.random.default_rng(seed)
    client = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    x = rng.normal(size=(len(client), *shape)).astype(np.float32)
    return {"x": x, "y": rng.permutation(len(client)) % classes, "client": client}


STATEFUL = "algorithm=custom algorithm._target_=methods.Remembering state_memory=0.02"


def custom(name):
    return f"model=custom model._target_=nets.{name}"
