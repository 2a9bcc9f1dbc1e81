"""The stacked engine beside the serial one: Fashion-MNIST in 1,000 IID clients, 100 a round, and a user's MLP.

Arguments are further overrides for both, such as local.momentum=0.9.
"""

import statistics
import sys

import measuring
from workloads import fashion_mnist_overrides


def main() -> None:
    overrides = [*fashion_mnist_overrides(), "partition.clients=1000", "clients_per_round=100", "rounds=30", "nprocs=2"]
    overrides += ["model=custom", "model._target_=networks.Mlp", *sys.argv[1:]]
    passes = [{e: measuring.fedstack([*overrides, f"engine={e}"]) for e in ("stacked", "serial")} for _ in range(3)]
    for engine, result in passes[0].items():
        seconds = statistics.median(results[engine].seconds for results in passes)
        print(f"{engine:8} {seconds:.4f} s a round, accuracy {result.accuracy:.4f}")
    ratio = statistics.median(results["serial"].seconds / results["stacked"].seconds for results in passes)
    print(f"stacking is {ratio:.1f} times as fast")


if __name__ == "__main__":
    main()
