"""The stacked engine beside the serial one: Fashion-MNIST in 1,000 IID clients, 100 a round, and a user's MLP.

Arguments are further overrides for both, such as local.momentum=0.9.
"""

import statistics
import sys

import measuring
from workloads import fashion_mnist_overrides, untimed_rounds

TURN, TURNS = 4, 10


def main() -> None:
    overrides = [*fashion_mnist_overrides(), "partition.clients=1000", "clients_per_round=100", "nprocs=2"]
    overrides += ["device=cpu"]
    overrides += [f"rounds={untimed_rounds(TURN) + TURN * TURNS}", "model=custom", "model._target_=networks.Mlp"]
    commands = {e: measuring.fedstack(*overrides, *sys.argv[1:], f"engine={e}") for e in ("stacked", "serial")}
    results = measuring.race(commands, TURN, TURNS)
    for engine, result in results.items():
        print(f"{engine:8} {statistics.median(result.seconds):.4f} s a round, accuracy {result.accuracy:.4f}")
    print(f"stacking is {measuring.ratio(results['serial'], results['stacked'])} times as fast")


if __name__ == "__main__":
    main()
