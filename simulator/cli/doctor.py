"""The `doctor` command: run each check on the ranks, and go on after one fails."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from simulator.cli import doctor_checks as doctor
from simulator.cli.launchers import Launcher
from simulator.config.config import Config
from simulator.errors import ConfigError, Interrupted, RunError
from simulator.job.job import Job
from simulator.job.prepare import prepare
from simulator.runtime.devices import Devices, cores
from simulator.runtime.group import Group
from simulator.runtime.precision import PRECISIONS, Unsupported
from simulator.runtime.spawn import Work

KEYS = ("device", "device_list", "nprocs", "threads", "timeout")


def examine(launcher: Launcher, words: list[str], configure: Callable[[list[str]], dict[str, Config]]) -> int:
    """Returns the exit status."""
    for word in words:
        if word.partition("=")[0] not in KEYS:
            raise ConfigError(f"{word}: doctor takes only {', '.join(KEYS)}").by_all()
    launcher.say(*launcher.once(doctor.installation))

    def config_of(overrides: str) -> Config:
        return launcher.configure([*f"{doctor.COMMON} {overrides}".split(), *words], configure)["job"]

    def on_devices(config: Config, work: Work) -> Any:
        job, size = launcher.prepare(config, _on_several_ranks)
        return launcher.submit(size, work, job)()

    def beside_the_cpu(overrides: str) -> tuple[str, float]:
        found = on_devices(config := config_of(f"{overrides} capture=false"), doctor.movement)
        plain: dict[str, Any] = {"device": "cpu", "device_list": None, "engine": "serial", "nprocs": 1}
        plain |= {"precision": PRECISIONS["fp32"](name="fp32"), "local": replace(config.local, fused=False)}
        reference = replace(config, **plain)
        error = launcher.once(lambda: doctor.relative_error(found, doctor.movement(prepare(reference), Group())))
        return "the CPU in fp32", error

    def beside_uncaptured(overrides: str) -> tuple[str, float]:
        config = config_of(overrides)
        devices = launcher.once(lambda: Devices.find(config.device, config.device_list, lambda _: None))
        if not devices.platform.captures_by_default:
            raise Unsupported(f"capture=auto captures nothing on the {devices.kind}")
        found, expected = (on_devices(replace(config, capture=each), doctor.movement) for each in (True, False))
        return "capture=false", doctor.relative_error(found, expected)

    launcher.say(*on_devices(config_of("engine=serial"), doctor.all_reduce), "ok       all-reduce")
    checks = [(beside_the_cpu, *each) for each in doctor.TRAININGS.items()]
    checks += [(beside_uncaptured, *each) for each in doctor.CAPTURED.items()]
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
