"""CPU seconds to score Fashion-MNIST's test set on one core, with and without the compiled kernels, in turns."""

import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
import workloads

from simulator.cli.main import configure
from simulator.evaluation.evaluator import Evaluator
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.runtime.group import Group

TURNS = 9


def seconds(runner: Runner, evaluator: Evaluator) -> float:
    started = time.thread_time()
    evaluator.score(runner.algorithm.models(runner.fed, runner.state))
    return time.thread_time() - started


def main(data: Path) -> None:
    np.savez(data, **workloads.fashion_mnist())
    for network in ("Mlp", "LeNet"):
        scorers = []
        for kernels in ("true", "false"):
            config = configure([*measuring.own_model(network, data), "device=cpu", f"kernels={kernels}"])["job"]
            runner = Runner(prepare(config), Group())
            scorers.append((runner, Evaluator(runner.fed, config.eval)))
        ours, plain = np.array([[seconds(*each) for each in scorers] for _ in range(TURNS)]).T
        print(f"{network}: {np.median(ours):.3f} s, or {np.median(ours / plain):.2f} of the time without kernels")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "fashion.npz"))
