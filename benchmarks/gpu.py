"""fedstack with its default settings on one GPU, beside pfl at its best and a compiled JAX round."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import measuring
import numpy as np
import torch
from measuring import Failed, Gated
from workloads import GPU_WORKLOADS, Assignment, GpuWorkload, all_rounds

from simulator.runtime.devices import cores

WIDTHS = (10, 10, 12, 28, 15, 25, 20)
HEADINGS = ("ms a round", "times best pfl (quartiles)", "first round s", "peak MB: used, reserved", "accuracy (rounds)")


class Bench:
    """The workloads on the chosen device, and the failures so far."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.failures = options, folder, 0
        on_gpu = options.device == "cuda"
        if on_gpu and not torch.cuda.is_available():
            sys.exit("torch sees no GPU. To try the scripts without one, give --device cpu")
        hardware = torch.cuda.get_device_name(0) if on_gpu else "the CPU, at a scale that only tries the scripts"
        print(f"torch {torch.__version__} on {hardware}", flush=True)
        self.workloads = {name: each if on_gpu else each.small() for name, each in GPU_WORKLOADS.items()}
        self.overrides = [*([] if on_gpu else ["nprocs=1"]), *options.set]
        # The contenders inherit these. JAX is told its platform so that it fails rather than fall back to the CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if on_gpu else ""
        os.environ["JAX_PLATFORMS"] = options.device
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # So that a time limit also ends the contenders and removes the data.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    def assignment(self, name: str, rounds: int) -> Assignment:
        workload, data = self.workloads[name], self.folder / f"{name}.npz"
        if not data.exists():
            np.savez(data, **workload.arrays())
        weights = measuring.save_first_weights(workload.network, self.folder)
        return Assignment(workload.network, str(data), weights, workload.cohort, rounds, workload.batch)

    def ours(self, assignment: Assignment, *overrides: str) -> list[str]:
        return measuring.ours(assignment, *self.overrides, *overrides)

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Show a contender's failure, and keep the others' figures."""
        try:
            yield
        except Failed as failure:
            self.failures += 1
            print(failure, flush=True)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", nargs="*", choices=GPU_WORKLOADS, default=list(GPU_WORKLOADS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the scripts on tiny data")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for fedstack")
    return parser


def settings_used(run_dir: Path) -> str:
    summary = json.loads((run_dir / "summary.json").read_text())
    return ", ".join(f"{key} {summary.get(key, 'not recorded')}" for key in ("engine", "pack_size", "capture"))


def follow_memory(bench: Bench, name: str, rounds: int) -> None:
    turn = max(1, rounds // 10)
    assignment = replace(bench.assignment(name, 2 + 10 * turn), turn=turn)
    with contextlib.ExitStack() as stack:
        ours = Gated(bench.ours(assignment), stack)
        for _ in range(10):
            ours.take_turn()
        ours.finish()
    print(f"device MB of {name}, every {turn} rounds up to round {1 + 10 * turn}:")
    for kind in ("used", "reserved"):
        print(f"  {kind:10}" + " ".join(_megabytes(memory, kind) for memory in ours.memory))
    if ours.memory[0]:
        growth = max(memory["reserved"] for memory in ours.memory) - ours.memory[0]["reserved"]
        print(f"  reserved memory {f'grew by {growth:.0f} MB' if growth else 'is flat'} after round {1 + turn}")


def entries(bench: Bench, name: str, run_dir: Path) -> dict[str, tuple[list[str], int]]:
    """Each contender's command and its number of rounds."""
    options, workload = bench.options, bench.workloads[name]
    fast = replace(bench.assignment(name, all_rounds(workload.turn, options.turns)), turn=workload.turn)
    slow = replace(fast, rounds=all_rounds(workload.pfl_turn, options.turns), turn=workload.pfl_turn)
    found = {"fedstack": (bench.ours(fast, f"run_dir={run_dir}"), fast.rounds)}
    for count in _process_counts(options.pfl_processes, workload):
        command = measuring.under_torchrun(options.pfl_python, "rival_pfl_one_gpu.py", count, slow)
        found[f"pfl x{count}"] = command, slow.rounds
    if options.jax_python:
        found["JAX"] = [options.jax_python, str(measuring.HERE / "rival_jax.py"), fast.argument()], fast.rounds
    return found


def _process_counts(wanted: list[int], workload: GpuWorkload) -> list[int]:
    return sorted({min(count, cores(), workload.cohort) for count in wanted})


def race(bench: Bench, commands: dict[str, list[str]]) -> dict[str, Gated]:
    """Start them one by one, then take turns, of which the first warms up. Gives those that finished."""
    running: dict[str, Gated] = {}
    with contextlib.ExitStack() as stack:
        for who, command in commands.items():
            with bench.going_on():
                running[who] = Gated(command, stack)
        for action in (*[Gated.take_turn] * (1 + bench.options.turns), Gated.finish):
            for who in list(running):
                contender = running.pop(who)
                with bench.going_on():
                    action(contender)
                    running[who] = contender
    for contender in running.values():
        del contender.seconds[0]
    return running


def compare(bench: Bench, name: str) -> None:
    run_dir = bench.folder / name
    entered = entries(bench, name, run_dir)
    results = race(bench, {who: command for who, (command, _) in entered.items()})
    seconds = {who: statistics.median(result.seconds) for who, result in results.items()}
    best = min((who for who in results if who.startswith("pfl")), key=seconds.__getitem__, default=None)
    print()
    measuring.row(WIDTHS, "workload", "who", *HEADINGS)
    for who, result in results.items():
        speed = f"{1000 * seconds[who]:.2f}", measuring.ratio(results[best], result) if best else "-"
        peaks = ", ".join(_megabytes(result.memory[-1], kind) for kind in ("peak used", "peak reserved"))
        accuracy = f"{result.accuracy:.3f} ({entered[who][1]})"
        measuring.row(WIDTHS, name, who, *speed, f"{result.first_round:.1f}", peaks, accuracy)
    if not (ours := results.get("fedstack")):
        return
    print(f"{name}: fedstack ran with {settings_used(run_dir)}")
    if best:
        print(f"{name}: it is {measuring.ratio(results[best], ours)} times as fast as the best pfl, {best}")
    if "JAX" in results:
        print(f"{name}: it takes {measuring.ratio(ours, results['JAX'])} times as long as JAX", flush=True)
    if name in bench.options.uncaptured:
        with bench.going_on(), contextlib.ExitStack() as stack:
            plain = Gated(bench.ours(replace(bench.assignment(name, 2), turn=1), "capture=false"), stack)
            print(
                f"{name}: with capture=false the first round ends after {plain.first_round:.1f} s, "
                f"so capturing adds {ours.first_round - plain.first_round:.1f} s",
                flush=True,
            )


def _megabytes(memory: dict[str, float], kind: str) -> str:
    return f"{memory[kind]:.0f}" if kind in memory else "-"


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _python(path: str) -> str:
    """Contenders run in folders of their own. A link is not followed, since that would leave its environment."""
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return str(Path(path).absolute())


def main() -> int:
    parser = arguments(__doc__)
    add, here = parser.add_argument, sys.executable
    add("--pfl-python", type=_python, default=here, help="the Python of an environment that has pfl; else this one")
    add("--pfl-processes", type=_positive, nargs="+", default=[1, 4, 8], help="at most the cores and the cohort")
    add("--jax-python", type=_python, default=importlib.util.find_spec("jax") and here, help="likewise, for JAX")
    add("--turns", type=_positive, default=5, help="timed turns of each contender")
    add("--uncaptured", nargs="*", choices=GPU_WORKLOADS, default=list(GPU_WORKLOADS), help="also with capture=false")
    add("--memory-workload", choices=GPU_WORKLOADS, default="cnn")
    add("--memory-rounds", type=int, default=1000, help="rounds over which memory is followed; 0 for none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        if not options.jax_python:
            print("JAX is not installed, so it is left out")
        # First, so that no timed start-up is the one that reads the libraries from the disk.
        if options.memory_rounds > 0:
            with bench.going_on():
                follow_memory(bench, options.memory_workload, options.memory_rounds)
        for name in options.workloads:
            compare(bench, name)
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
