"""fedstack beside pfl and a hand-written loop, from the same data and the same first weights."""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import measuring
import networks
import numpy as np
import safetensors.torch
import torch
from workloads import WORKLOADS

from simulator.runtime.devices import cores


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload = WORKLOADS[name]
    data = folder / f"{workload.data.__name__}.npz"
    if not data.exists():
        np.savez(data, **workload.data())
    torch.manual_seed(0)
    weights = getattr(networks, workload.network)().state_dict()
    safetensors.torch.save_file(weights, folder / "first.safetensors")
    np.savez(folder / "first.npz", **weights)

    ranks = torch.cuda.device_count() or min(cores(), workload.cohort)
    ours = [*measuring.own_model(workload.network, data), f"init_weights={folder / 'first.safetensors'}"]
    ours += [f"clients_per_round={workload.cohort}", f"rounds={workload.rounds}", f"nprocs={ranks}"]
    if torch.cuda.device_count() == 1:
        print(f"{name}: there is one GPU, so fedstack runs with pack_size={workload.cohort}")
        ours.append(f"pack_size={workload.cohort}")
    theirs = [name, str(data), str(folder / "first.npz")]
    contenders = {
        "fedstack": functools.partial(measuring.fedstack, ours + options.set),
        "pfl": functools.partial(measuring.rival, options.pfl_python, "rival_pfl.py", ranks, theirs),
        "hand loop": functools.partial(measuring.rival, sys.executable, "rival_loop.py", ranks, theirs),
    }
    # The first pass measures memory and fills the file cache. The timed ones take turns, so that noise hits all alike.
    peaks = {who: run(memory=True).peak for who, run in contenders.items()}
    passes = [{who: run() for who, run in contenders.items()} for _ in range(options.repeats)]
    for who in contenders:
        ratios = [results["pfl"].seconds / results[who].seconds for results in passes]
        seconds, start, accuracy = (
            statistics.median(getattr(results[who], figure) for results in passes)
            for figure in ("seconds", "first_round", "accuracy")
        )
        speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        _row(name, who, f"{seconds:.4f}", speed, f"{start - seconds:.1f}", f"{peaks[who]:.0f}", f"{accuracy:.3f}")


def _row(*cells: str) -> None:
    print("".join(cell.ljust(width) for cell, width in zip(cells, (10, 11, 11, 22, 12, 10, 8), strict=True)), flush=True)


def main() -> None:
    usual = [name for name in WORKLOADS if name != "cifar" or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl-python", required=True, help="the Python of an environment that has pfl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for fedstack")
    options = parser.parse_args()
    options.pfl_python = str(Path(options.pfl_python).absolute())
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{cores()} CPU cores"
    print(f"torch {torch.__version__} on {hardware}; medians of {options.repeats} runs")
    _row("workload", "who", "s a round", "times pfl (range)", "start-up s", "peak MB", "accuracy")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
