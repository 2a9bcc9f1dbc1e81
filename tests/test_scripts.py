"""The scripts for Docker and Slurm, with programs in their place that print their arguments."""

import configparser
import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def arguments_of(script, folder, programs, variables, *arguments):
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", **variables}
    command = ["bash", ROOT / script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_ascend_container_gets_its_devices_and_driver(tmp_path):
    programs = {"docker": 'printf "%s\\n" "$@"'}
    words = arguments_of("docker/run-ascend.sh", tmp_path, programs, {"NPUS": "2,5"}, "fedstack", "run_dir=a b")
    devices = [words[place + 1].removeprefix("/dev/") for place, word in enumerate(words) if word == "--device"]
    assert devices == ["davinci2", "davinci5", "davinci_manager", "devmm_svm", "hisi_hdc"]
    assert "type=bind,source=/usr/local/dcmi,target=/usr/local/dcmi,readonly" in words
    assert words[-3:] == ["fedstack:ascend", "fedstack", "run_dir=a b"]


def test_the_slurm_script_starts_torchrun_on_each_node(tmp_path):
    from torch.distributed.run import parse_args

    programs = {"srun": 'echo "$1"; shift; exec "$@"', "torchrun": 'printf "%s\\n" "$@"'}
    programs["scontrol"] = "printf 'one\\ntwo\\n'"
    job = {"SLURM_JOB_NODELIST": "one,two", "SLURM_NNODES": "2", "SLURM_JOB_ID": "31234", "SLURM_CPUS_PER_TASK": "32"}
    cores, *words = arguments_of("examples/slurm.sbatch", tmp_path, programs, job, "run_dir=x")
    assert cores == "--cpus-per-task=32"
    options = parse_args(words)
    assert (options.nnodes, options.rdzv_endpoint, options.module) == ("2", "one:21234", True)
    assert [options.training_script, *options.training_script_args] == ["launch", "resume=auto", "run_dir=x"]


def test_the_images_pin_every_dependency():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    needed = set(re.findall(r"^[\w-]+", setup["options"]["install_requires"], re.MULTILINE))
    pinned = set(re.findall(r"^([\w-]+)==", (ROOT / "docker/requirements.txt").read_text(), re.MULTILINE))
    assert needed - pinned == {"torch"}
