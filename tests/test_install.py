"""The package, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import nbformat
import pytest
import torch
from conftest import Run
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
USERS_MODULE = """
from torch import nn
def Net(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 10))
"""


def call(*command, cwd, env=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_run_the_preset(tmp_path, source):
    copy, home, work = tmp_path / "copy", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "*.so"))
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
    # From git, it is installed as on a machine without a compiler.
    environment = os.environ | ({"CC": "false"} if source == "git" else {})
    call(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package, cwd=tmp_path, env=environment
    )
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
    assert Run(work / "a").summary["kernels"] == (source == "wheel")
    assert Run(work / "a").log.count("without compiled kernels, since they were not built. Install") == (
        source == "git"
    )
    if source == "wheel":
        follow_the_tutorial(home, tmp_path / "tutorial")


def follow_the_tutorial(home, folder):
    """Its notebook has it word for word."""
    torchrun = home / "bin/torchrun"  # The borrowed torch has not installed its own.
    torchrun.write_text(f'#!/bin/sh\nexec {home}/bin/python -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    folder.mkdir()
    environment = {**os.environ, "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    environment |= {"IPYTHONDIR": str(folder / ".ipython"), "JUPYTER_RUNTIME_DIR": str(folder / ".jupyter")}
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    NotebookClient(notebook).execute(cwd=str(folder), env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert printed.endswith("the same bits\n")
    assert "Normalised" in (folder / "figures/paper/table.md").read_text()
    shown, found = (
        float(re.search(r"finished 30 rounds .*?test/accuracy ([\d.]+)", text)[1])
        for text in ((ROOT / "docs/tutorial.md").read_text(), printed)
    )
    assert found == pytest.approx(shown, abs=0.01)
