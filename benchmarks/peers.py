"""fedstack beside pfl and a hand-written loop, from the same data and the same first weights."""

import argparse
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

    def rival(python: str, script: str) -> list[str]:
        arguments = [measuring.HERE / script, name, data, folder / "first.npz"]
        return [python, *measuring.TORCHRUN, f"--nproc-per-node={ranks}", *map(str, arguments)]

    commands = {
        "fedstack": measuring.fedstack(*ours, *options.set),
        "pfl": rival(options.pfl_python, "rival_pfl.py"),
        "hand loop": rival(sys.executable, "rival_loop.py"),
    }
    results = measuring.race(commands, workload.turn, workload.turns)
    for who, result in results.items():
        seconds = statistics.median(result.seconds)
        figures = f"{result.first_round - seconds:.1f}", f"{result.peak:.0f}", f"{result.accuracy:.3f}"
        _row(name, who, f"{seconds:.4f}", measuring.ratio(results["pfl"], result), *figures)


def _row(*cells: str) -> None:
    print(
        "".join(cell.ljust(width) for cell, width in zip(cells, (10, 11, 11, 24, 12, 10, 8), strict=True)), flush=True
    )


def main() -> None:
    usual = [name for name in WORKLOADS if name != "cifar" or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl-python", required=True, help="the Python of an environment that has pfl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for fedstack")
    options = parser.parse_args()
    options.pfl_python = str(Path(options.pfl_python).absolute())
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{cores()} CPU cores"
    print(f"torch {torch.__version__} on {hardware}")
    _row("workload", "who", "s a round", "times pfl (quartiles)", "start-up s", "peak MB", "accuracy")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
