"""What engine=auto chooses beside the serial engine, and what the audit costs: CPU seconds of one rank, in turns.

Each argument is a preset or a workload. Where `auto` stacks, it is `engine=stacked`. A run's time is worked out from
its first rounds, with scoring: the recording and the first audits count once, and later audits as often as they come.
"""

import sys
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
import workloads

from simulator.cli.main import configure
from simulator.engine.stacked import audit
from simulator.evaluation.evaluator import Evaluator
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.runtime.group import Group

WIDTHS = (26, 10, 14, 14, 14, 10)
ROUNDS, SECONDS = 100, 4
PRESETS = (
    "fedprox fedprox_synthetic fedadam scaffold fedbuff fedpac fedgkt feddct fedgc simclr simsiam segmentation ctpn"
)
PRESETS += " privacy robust compression clock"
audited = [0.0]


def timed_audit(*arguments: object, difference=audit.difference) -> str | None:
    started = time.process_time()
    found = difference(*arguments)
    audited[-1] += time.process_time() - started
    return found


class Timed:
    def __init__(self, overrides: list[str]) -> None:
        self.job = prepare(configure([*overrides, "device=cpu", "nprocs=1"])["job"])
        self.runner, self.seconds, self.audits = Runner(self.job, Group()), [], []
        self.evaluator = Evaluator(self.runner.fed, self.job.config.eval)

    def round(self) -> None:
        runner, started = self.runner, time.process_time()
        audited.append(0.0)
        with runner.round(len(self.seconds) + 1) as state:
            if self.job.config.eval.every == 1:
                self.evaluator.score(runner.algorithm.models(runner.fed, state))
        self.seconds.append(time.process_time() - started)
        self.audits.append(audited[-1])

    def totals(self) -> tuple[float, float]:
        """Of ROUNDS rounds, and of their audits."""
        done, usual = len(self.seconds), np.median(np.subtract(self.seconds, self.audits)[1:])
        later = (ROUNDS.bit_length() - done.bit_length()) * self.audits[1]
        return sum(self.seconds) + usual * (ROUNDS - done) + later, sum(self.audits) + later


def overrides_of(name: str, folder: Path) -> list[str]:
    if name not in workloads.WORKLOADS:
        on_fashion = "fashion" in name or name.endswith("_cnn")
        return [f"+experiment={name}", *(workloads.fashion_mnist_overrides() if on_fashion else ())]
    workload = workloads.WORKLOADS[name]
    np.savez(data := folder / "data.npz", **workload.data())
    weights = measuring.save_first_weights(workload.network, folder)
    return measuring.ours(
        workloads.Assignment(workload.network, str(data), weights, workload.cohort, ROUNDS, **workload.settings)
    )[3:]


def main() -> None:
    audit.difference = timed_audit
    measuring.row(WIDTHS, "run", "auto is", "auto, s", "serial, s", "times serial", "audit, %")
    for name in sys.argv[1:] or PRESETS.split():
        with tempfile.TemporaryDirectory() as folder:
            overrides = overrides_of(name, Path(folder))
            auto, serial = (Timed([*overrides, f"engine={engine}"]) for engine in ("auto", "serial"))
        while len(auto.seconds) < 3 or (sum(serial.seconds[1:]) < SECONDS and len(auto.seconds) < ROUNDS):
            auto.round()
            serial.round()
        (ours, audits), (theirs, _) = auto.totals(), serial.totals()
        engine = "serial" if auto.runner.fed.trainer.route.is_left else auto.job.config.engine
        figures = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", f"{100 * audits / ours:.2f}"
        measuring.row(WIDTHS, name, engine, *figures)


if __name__ == "__main__":
    main()
