"""Runs on the stand-ins for torch-npu and Apex, which need a process apart."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import PYTHONPATH
from conftest import Run

from simulator.errors import RunError

needs_python_devices = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch is too old for a device that is written in Python",
)

TESTS = Path(__file__).parent
PATH = {"PYTHONPATH": os.pathsep.join([PYTHONPATH, str(TESTS / "standins")])}
SMALL = "rounds=2 local.batch_size=4 local.momentum=0.5"
SIZES = [3, 4, 9, 6]


@contextlib.contextmanager
def machine(folder, **environment):
    """Gives a function like the `run` fixture, on two pretend devices."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, **PATH, **environment}
    numbers = itertools.count()

    def run(*overrides, path=None):
        path = path or folder / f"npu{next(numbers)}"
        print("device=npu device_list=[3,1]", *overrides, f"run_dir={path}", file=server.stdin, flush=True)
        if error := json.loads(next(line for line in server.stdout if line.startswith("reply "))[6:]):
            raise RunError(error)
        return Run(path)

    with subprocess.Popen([sys.executable, TESTS / "serving.py"], env=environment, **pipes) as server:
        yield run
        server.communicate()


def assert_close(found, expected, tolerance=1e-6):
    both = ([(each.path / "model.safetensors").exists() and each.weights, each.personal] for each in (found, expected))
    torch.testing.assert_close(*both, atol=tolerance, rtol=0)
