"""`fedstack doctor`: what is installed, and whether the devices give the CPU's results."""

import contextlib
import math
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import torch

from simulator import __version__
from simulator.cli.launchers import Launcher
from simulator.config.config import GROUPS, Config
from simulator.errors import ConfigError, Interrupted, RunError
from simulator.job.job import Job
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.notes import Notes
from simulator.runtime.devices import Devices, cores, describe
from simulator.runtime.group import Group
from simulator.runtime.platforms import PACKAGES, PLATFORMS
from simulator.runtime.precision import Unsupported
from simulator.runtime.spawn import Work

KEYS = ("device", "device_list", "nprocs", "threads", "timeout")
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


def examine(launcher: Launcher, words: list[str], configure: Callable[[list[str]], dict[str, Config]]) -> int:
    """Run each check on the ranks, and go on after one fails. Returns the exit status."""
    for word in words:
        if word.partition("=")[0] not in KEYS:
            raise ConfigError(f"{word}: doctor takes only {', '.join(KEYS)}").by_all()
    launcher.say(*launcher.once(installation))

    def config_of(overrides: str) -> Config:
        return launcher.configure([*f"{COMMON} {overrides}".split(), *words], configure)["job"]

    def on_devices(config: Config, work: Work) -> Any:
        job, size = launcher.prepare(config, _on_several_ranks)
        return launcher.submit(size, work, job)()

    def beside_the_cpu(overrides: str) -> tuple[str, float]:
        found = on_devices(config := config_of(f"{overrides} capture=false"), movement)
        plain: dict[str, Any] = {"device": "cpu", "device_list": None, "engine": "serial", "nprocs": 1}
        plain |= {"precision": GROUPS["precision"]["fp32"](name="fp32"), "local": replace(config.local, fused=False)}
        reference = replace(config, **plain)
        error = launcher.once(lambda: relative_error(found, movement(prepare(reference), Group())))
        return "the CPU in fp32", error

    def beside_uncaptured(overrides: str) -> tuple[str, float]:
        config = config_of(overrides)
        devices = launcher.once(lambda: Devices.find(config.device, config.device_list, Notes()))
        if not devices.platform.captures_by_default:
            raise Unsupported(f"capture=auto captures nothing on the {devices.kind}")
        found, expected = (on_devices(replace(config, capture=each), movement) for each in (True, False))
        return "capture=false", relative_error(found, expected)

    launcher.say(*on_devices(config_of("engine=serial"), all_reduce), "ok       all-reduce")
    checks = [(beside_the_cpu, *each) for each in TRAININGS.items()]
    checks += [(beside_uncaptured, *each) for each in CAPTURED.items()]
    failures = 0
    for compare, name, (overrides, tolerance) in checks:
        try:
            reference, error = compare(overrides)
            verdict = "ok" if error <= tolerance else "FAILED"
            detail = f"differs from {reference} by {error:.1e} of the update; {tolerance:g} is allowed"
        except Interrupted:
            raise
        except Unsupported as reason:
            verdict, detail = "skipped", str(reason)
        except RunError as failure:
            launcher.report(failure)
            verdict, detail = "FAILED", "see the error above"
        failures += verdict == "FAILED"
        launcher.say(f"{verdict:8} {name}: {detail}")
    launcher.say(f"{failures} of the checks failed; put this output in a bug report" if failures else "all is well")
    return int(failures > 0)


def _on_several_ranks(config: Config) -> Job:
    job = prepare(config)
    if config.nprocs != "auto":
        return job
    return replace(job, config=replace(job.config, nprocs=len(job.devices.ids) or min(2, cores())))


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
    job.devices.platform.set_deterministic(job.config.deterministic)  # An NPU keeps the first setting.
    group.connect(device, job.config.timeout)
    values = torch.arange(-500, 500) * (2**45 + 1)
    total = (values + group.rank).to(device)
    group.add(total)
    if not all(group.gather(torch.equal(total.cpu(), values * group.size + sum(range(group.size))))):
        raise RunError(f"{job.devices.platform.backend} gave a wrong sum of int64 values").by_all()
    return group.gather(f"rank {group.rank} on {describe(device)}")


def movement(job: Job, group: Group) -> Arrays:
    """Train without a run folder, and return how each parameter has changed."""
    with contextlib.closing(Runner(job, group)) as runner:
        first = runner.fed.trainer.layout.copy()
        for number in range(1, job.config.rounds + 1):
            with runner.round(number):
                pass
    # Arrays, since torch would send tensors to the launcher through shared memory.
    names = runner.fed.trainer.layout.parameters
    return {name: (runner.state["model"][name] - first[name]).cpu().numpy() for name in names}


def relative_error(found: Arrays, expected: Arrays) -> float:
    error = sum(((found[name] - change) ** 2).sum() for name, change in expected.items())
    return math.sqrt(error / sum((change**2).sum() for change in expected.values()))
