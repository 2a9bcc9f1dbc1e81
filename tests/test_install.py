"""The package, installed outside the checkout."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from conftest import Run

ROOT = Path(__file__).parents[1]
USERS_MODULE = """
from torch import nn
def Net(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 10))
"""


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_run_the_preset(tmp_path, source):
    copy, home, work = tmp_path / "copy", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build"))
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", copy)
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            call("git", *arguments.split(), cwd=copy)
        package = f"git+file://{copy}"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(copy)
    # The dependencies are borrowed. A path added this way doesn't bring the editable checkout with it.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(torch.__file__).parents[1]))

    (work / "conf").mkdir(parents=True)
    (work / "conf/__init__.py").touch()
    (work / "my_nets.py").write_text(USERS_MODULE)
    assert str(home) in call(python, "-c", "import simulator; print(simulator.__file__)", cwd=work)
    preset = "+experiment=fedprox", "rounds=2", "device=cpu"
    model = "model=custom", "model._target_=my_nets.Net", "+model.width=4"
    call(python, "-m", "launch", *preset, *model, "run_dir=a", "nprocs=1", cwd=work)
    call(home / "bin/fedstack", *preset, *model, "run_dir=b", "nprocs=2", cwd=work)
    assert Run(work / "a").outcome == Run(work / "b").outcome
    assert (packages / "simulator/py.typed").exists()
