"""Choosing devices, and `fedstack doctor`. The accelerators here are only counted; test_npu.py trains on one."""

import importlib.util
from pathlib import Path

import pytest
import torch
from conftest import NO_NOTES

from simulator.cli import doctor
from simulator.cli.main import main
from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.runtime.devices import Devices
from simulator.runtime.platforms import PLATFORMS


@pytest.fixture
def gpus(monkeypatch):
    def gpus(count, visible=None, plugged_in=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(Path, "glob", lambda *_: iter([Path("nvidia0")] * plugged_in))
        monkeypatch.setattr(PLATFORMS["npu"], "count", lambda: 0)
        for variable in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
            monkeypatch.delenv(variable, raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return gpus


def test_auto_takes_what_is_there(gpus):
    gpus(3)
    assert Devices.find("auto", None, NO_NOTES) == Devices("cuda", (0, 1, 2))
    assert Devices.find("cuda", (2, 0), NO_NOTES) == Devices("cuda", (2, 0))
    assert Devices.find("cpu", None, NO_NOTES) == Devices("cpu")
    gpus(0, visible="", plugged_in=True)
    assert Devices.find("auto", None, NO_NOTES) == Devices("cpu")


@pytest.mark.parametrize(
    ("count", "visible", "device", "ids", "message"),
    [
        (2, "4,5", "auto", (4,), "the visible cuda devices are 0 to 1 under CUDA_VISIBLE_DEVICES=4,5"),
        (0, "9", "auto", None, "sees no cuda device under CUDA_VISIBLE_DEVICES=9"),
        (0, None, "cuda", None, "sees no cuda device"),
        (2, None, "npu", None, "sees no npu device"),
        (0, None, "auto", (0,), "gives the CPU here"),
    ],
)
def test_a_missing_device_is_never_replaced_by_the_cpu(gpus, count, visible, device, ids, message):
    gpus(count, visible)
    with pytest.raises(ConfigError, match=message):
        Devices.find(device, ids, NO_NOTES)


def test_a_gpu_that_torch_cannot_use_gets_a_warning(gpus):
    gpus(0, plugged_in=True)
    notes = Notes()
    assert Devices.find("auto", None, notes) == Devices("cpu")
    assert "running on the CPU, although this machine has an NVIDIA GPU" in notes[0]


@pytest.mark.parametrize("listed", ["0, 1", "0,0", "all"])
def test_a_list_of_npus_that_would_be_misread_is_refused(monkeypatch, listed):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    with pytest.raises(ConfigError, match="must be distinct ids with commas and no spaces"):
        Devices.find("npu", None, NO_NOTES)


def test_deterministic_is_set_for_each_job(run):
    for setting in (True, False):
        run(f"rounds=0 deterministic={setting}")
        assert torch.are_deterministic_algorithms_enabled() == setting


@pytest.mark.slow
def test_doctor_checks_real_ranks_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "device=cpu", "nprocs=2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"torch {torch.__version__}" in lines[0]
    assert "rank 1 on cpu" in lines
    assert sum(line.startswith("ok ") for line in lines) == 1 + len(doctor.TRAININGS)
    assert list(tmp_path.iterdir()) == []


def test_doctor_reports_a_wrong_result_and_a_crash_and_goes_on(monkeypatch, capsys):
    checks = {"rough": ("precision=bf16", 1e-6), "broken": ("local.lr=1e30", 1), "sound": ("engine=serial", 0)}
    monkeypatch.setattr(doctor, "TRAININGS", checks)
    monkeypatch.setattr(doctor, "CAPTURED", {})
    assert main(["doctor", "device=cpu", "nprocs=1"]) == 1
    verdicts = [line.split(":")[0].split() for line in capsys.readouterr().out.splitlines()[-4:-1]]
    assert verdicts == [["FAILED", "rough"], ["FAILED", "broken"], ["ok", "sound"]]


def test_doctor_takes_no_training_settings(capsys):
    assert main(["doctor", "rounds=1"]) == 2
    assert "doctor takes only device" in capsys.readouterr().err
