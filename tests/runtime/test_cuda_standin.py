"""test_gpu.py on the stand-in for CUDA, which needs a process apart."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from commands import PYTHONPATH

TESTS = Path(__file__).parents[1]
GPU_TESTS = TESTS / "runtime/test_gpu.py"
NEED_HARDWARE = {
    "test_the_profile_shows_kernels",
    "test_nccl_adds_int64",
    "test_two_gpus_give_the_bits_of_one",
    "test_ddp_on_two_gpus_matches_one",
}

pytestmark = pytest.mark.skipif(
    torch.backends.cuda.is_built() or sys.platform != "linux", reason="the stand-in needs torch's CPU build on Linux"
)


def on_the_standin(folder):
    """The test functions that ran, and those that were skipped. None may fail."""
    path = os.pathsep.join([str(TESTS / "standins/cuda_device"), PYTHONPATH])
    options = ["-q", "--tb=short", f"--basetemp={folder}/runs", f"--junitxml={folder}/report.xml"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", GPU_TESTS, "-p", "no:cacheprovider", *options],
        env={**os.environ, "PYTHONPATH": path, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-5000:]
    ran, skipped = set(), set()
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        is_skipped = case.find("skipped[@type='pytest.skip']") is not None
        (skipped if is_skipped else ran).add(case.get("name").partition("[")[0])
    return ran, skipped


@pytest.mark.slow
def test_every_gpu_test_that_needs_no_hardware_passes(tmp_path):
    ran, skipped = on_the_standin(tmp_path)
    assert skipped == NEED_HARDWARE
    assert ran == set(re.findall(r"^def (test_\w+)", GPU_TESTS.read_text(), re.MULTILINE)) - NEED_HARDWARE
