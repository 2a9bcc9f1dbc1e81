"""Personal evaluation beside training: FedPer on Fashion-MNIST in 1,000 IID clients, 100 a round, and a user's MLP.

Arguments are further overrides, such as nprocs=1.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import measuring
from workloads import fashion_mnist_overrides

from simulator.runs.summary import read_metrics

ROUNDS = 8


def main() -> None:
    overrides = [*fashion_mnist_overrides(), "partition.clients=1000", "clients_per_round=100", "algorithm=fedper"]
    overrides += ["model=custom", "model._target_=networks.Mlp", f"rounds={ROUNDS}", "eval.every=1"]
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        measuring.run_alone(measuring.fedstack(*overrides, *sys.argv[1:]), run_dir)
        rounds = read_metrics(run_dir)
    typical = rounds[1:] or rounds  # The first round warms up.
    for key in ("time/train", "time/evaluate"):
        print(f"{key:18} {statistics.median(each[key] for each in typical):.4f} s, median of {len(typical)} rounds")
    print(f"{'personal/accuracy':18} {rounds[-1]['personal/accuracy']:.6f} after round {rounds[-1]['round']}")


if __name__ == "__main__":
    main()
