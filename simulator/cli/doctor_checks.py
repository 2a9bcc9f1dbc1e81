"""`fedstack doctor`: what is installed, and whether the devices give the CPU's results."""

import contextlib
import math
import os
import platform
from importlib import metadata

import numpy as np
import torch

from simulator import __version__
from simulator.errors import RunError
from simulator.job.job import Job
from simulator.job.runner import federation
from simulator.runtime.devices import cores, describe
from simulator.runtime.group import Group
from simulator.runtime.platforms import PACKAGES, PLATFORMS

Arrays = dict[str, np.ndarray]

COMMON = "rounds=3 partition.clients=32 local.batch_size=16 local.momentum=0.5 deterministic=true timeout=300"
# Overrides, and the error that rounding may cause, as a share of how far the weights have moved.
TRAININGS = {
    "serial engine": ("engine=serial algorithm=fedprox", 0.01),
    "stacked engine": ("engine=stacked algorithm=fedprox pack_size=4", 0.01),
    "convolutions, automatic engine": ("model=lenet5 pack_size=4", 0.05),
    "fused AdamW": ("local.fused=true local.optimizer=adamw local.momentum=0 local.lr=0.001", 0.05),
    "DDP": ("algorithm=centralized local.batch_size=256", 0.01),
    "fp16": ("precision=fp16", 0.05),
    "bf16": ("precision=bf16", 0.1),
}
# These are compared with capture=false on the same devices.
CAPTURED = {
    "captured steps": ("engine=stacked algorithm=fedprox schedule=cosine pack_size=4", 0.01),
    "captured convolutions": ("engine=stacked model=resnet8 local.lr=0.01 data.augment=[flip] pack_size=4", 0.05),
    "captured lanes": ("engine=lanes model=lenet5 pack_size=4", 0.05),
}


def installation() -> list[str]:
    versions = [f"fedstack {__version__}", f"python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in (*PACKAGES, "numpy", "hydra-core", "safetensors"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    lines = [", ".join(versions), f"{platform.platform()}, {cores()} cores"]
    prefixes = tuple(prefix for each in PLATFORMS.values() for prefix in each.settings)
    lines += [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(prefixes)]
    for each in PLATFORMS.values():
        if each.kind != "cpu":
            try:
                count = each.count()
                found = f"{count} visible, {each.software()}" if count else each.unused() or "none"
            except RunError as error:
                found = str(error)
            lines.append(f"{each.kind}: {found}")
    return lines


def all_reduce(job: Job, group: Group) -> list[str]:
    """Add integers that float64 could not hold, over the devices' back end. Returns a line for each rank."""
    device = job.devices.claim(group.local_rank)
    group.connect(device, job.config.timeout)
    values = torch.arange(-500, 500) * (2**45 + 1)
    total = (values + group.rank).to(device)
    group.add(total)
    if not all(group.gather(torch.equal(total.cpu(), values * group.size + sum(range(group.size))))):
        raise RunError(f"{job.devices.platform.backend} gave a wrong sum of int64 values").by_all()
    return group.gather(f"rank {group.rank} on {describe(device)}")


def movement(job: Job, group: Group) -> Arrays:
    """Train without a run folder, and return how each parameter has changed."""
    fed, algorithm = federation(job, group)
    first = fed.trainer.layout.copy()
    with contextlib.closing(fed.clients):
        state = algorithm.init(fed, first)
        for number in range(1, job.config.rounds + 1):
            fed.begin(number)
            state = algorithm.round(fed, state)
            fed.end()
            fed.clients.commit(number)
    # Arrays, since torch would send tensors to the launcher through shared memory.
    return {name: (state["model"][name] - first[name]).cpu().numpy() for name in fed.trainer.layout.parameters}


def relative_error(found: Arrays, expected: Arrays) -> float:
    error = sum(((found[name] - change) ** 2).sum() for name, change in expected.items())
    return math.sqrt(error / sum((change**2).sum() for change in expected.values()))
