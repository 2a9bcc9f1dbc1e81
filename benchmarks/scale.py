"""How time and memory follow the population, the cohort, the rounds and the ranks."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
import workloads

TWO_RANKS = ("device=cpu", "nprocs=2")
BARE_SPAWN = """
import os, sys
import torch.distributed as dist, torch.multiprocessing

def rank(number):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=number, world_size=2)
    dist.barrier()
    print("ready", flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, nprocs=2)
"""


def race(variants: dict[str, list[str]], turn: int, turns: int) -> list[measuring.Contender]:
    rounds = f"rounds={workloads.untimed_rounds(turn) + turn * turns}"
    commands = {name: measuring.fedstack(*TWO_RANKS, rounds, *overrides) for name, overrides in variants.items()}
    results = measuring.race(commands, turn, turns)
    for name, result in results.items():
        print(f"  {name:20} {statistics.median(result.seconds):.4f} s a round, peak {result.peak:.0f} MB")
    return list(results.values())


def bare_spawn(folder: Path) -> float:
    (folder / "bare.py").write_text(BARE_SPAWN)
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, folder / "bare.py", folder / str(started)], stdout=subprocess.PIPE) as bare:
        bare.stdout.readline()
        seconds = time.perf_counter() - started
        bare.communicate()
    return seconds


def main(folder: Path) -> None:
    def saved(name: str, network: str, arrays: workloads.Arrays) -> list[str]:
        np.savez(folder / name, **arrays)
        return measuring.own_model(network, folder / f"{name}.npz")

    def population(clients: int) -> list[str]:
        overrides = saved(str(clients), "Logistic", workloads.gaussian(np.full(clients, 5), 16))
        return [*overrides, "+model.features=16", "clients_per_round=100"]

    print("population, with 100 clients a round and 5 samples of 16 floats a client")
    few = population(1000)
    small, large = race({"1,000 clients": few, "1,000,000 clients": population(1_000_000)}, 40, 15)
    print(f"  a round costs {measuring.ratio(large, small)} times as much")

    print("cohort, on mlp")
    mlp = saved("fashion", "Mlp", workloads.fashion_mnist())
    small, large = race({f"{size} a round": [*mlp, f"clients_per_round={size}"] for size in (100, 1000)}, 4, 10)
    print(f"  a round costs {measuring.ratio(large, small)} times as much")

    print("rounds, on mlp")
    (long,) = race({"2,000 rounds": [*mlp, "clients_per_round=100"]}, 100, 19)
    print("  " + ", ".join(f"{long.megabytes[turn]:.0f} MB at round {100 * (turn + 1)}" for turn in (0, 1, 9, 19)))

    print("ranks, on cnn")
    cnn = [*mlp, "model._target_=networks.LeNet", "clients_per_round=50"]
    one, two = race({"1 rank": [*cnn, "nprocs=1"], "2 ranks": cnn}, 3, 15)
    print(f"  two are {measuring.ratio(one, two)} times as fast")

    print("start-up of two ranks, median of 5")
    command = measuring.fedstack(*TWO_RANKS, "rounds=21", *few)
    pairs = [(bare_spawn(folder), measuring.race({"": command}, 10, 0)[""].first_round) for _ in range(5)]
    bare, ours = np.median(pairs, axis=0)
    print(f"  a bare torch spawn takes {bare:.1f} s; our first round has ended after {ours:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
