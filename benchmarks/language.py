"""LoRA on SmolLM2-135M: fedstack beside the usual peft loop, from the same adapter and on the same batches.

`shared` has a client for each task, whose samples begin with its instruction. `alpaca` has Alpaca's template, and
clients whose samples have nothing else in common. With --data, both take a JSON Lines file with the keys task,
instruction, input and output, and `alpaca` deals its samples out at random. Without, the texts are runs of words from
Python's own manual, with lengths like those of Super-NaturalInstructions and of Alpaca.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import measuring
import safetensors.torch
import torch

from simulator.runtime.devices import cores

MODEL, BATCH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 3e-4
WIDTHS = (10, 11, 11, 26, 10, 11, 22)


def generated(workload: str, clients: int, samples: int) -> list[list[dict]]:
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]

    def text(median: int, spread: float) -> str:
        start = rng.randrange(len(words) - 1000)
        return " ".join(words[start : start + max(1, min(round(median * rng.lognormvariate(0, spread)), 400))])

    def sample(instruction: str) -> dict:
        if workload == "shared":
            return {"instruction": instruction, "input": text(22, 0.4), "output": text(5, 0.7)}
        return {"instruction": text(11, 0.3), "input": text(8, 0.8) * (rng.random() < 0.4), "output": text(38, 0.9)}

    return [[sample(own) for _ in range(samples)] for own in [text(36, 0.4) for _ in range(clients)]]


def from_file(workload: str, clients: int, samples: int, path: Path) -> list[list[dict]]:
    rng, tasks = random.Random(0), defaultdict(list)
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        tasks[row["task"]].append({key: row[key] for key in ("instruction", "input", "output")})
    if workload == "shared":
        return [rng.sample(own, samples) for own in list(tasks.values())[:clients]]
    rows = rng.sample([row for own in tasks.values() for row in own], clients * samples)
    return [rows[client::clients] for client in range(clients)]


def compare(workload: str, options: argparse.Namespace, folder: Path) -> None:
    size, data = (workload, options.clients, options.steps * BATCH), folder / "data.jsonl"
    clients = from_file(*size, options.data) if options.data else generated(*size)
    data.write_text("".join(json.dumps(row | {"client": k}) + "\n" for k, own in enumerate(clients) for row in own))
    template, rounds = "alpaca" if workload == "alpaca" else "auto", 2 + options.turns
    given = ["data=instructions", f"data.path={data}", "data.client=client", "data.test_fraction=0", "device=cpu"]
    given += [f"data.template={template}", "model=huggingface", f"model.pretrained={MODEL}", "model.lora.rank=8"]
    ours = measuring.fedstack(*given, f"local.batch_size={BATCH}", f"local.lr={LR}", "local.shuffle=false")
    measuring.run_alone([*ours, "rounds=0", "nprocs=1"], folder / "first")
    settings = {"model": MODEL, "data": str(data), "template": template, "rounds": rounds, "batch": BATCH, "lr": LR}
    settings |= {"first": str(folder / "first/adapter"), "out": str(folder / "peft/adapter")}
    commands = {
        "fedstack": [*ours, f"rounds={rounds}", f"nprocs={cores()}", f"run_dir={folder / 'fedstack'}"],
        "peft": [sys.executable, str(measuring.HERE / "rival_peft.py"), json.dumps(settings)],
    }
    results = measuring.race(commands, 1, options.turns)
    first, theirs = _adapter(folder / "first"), _adapter(folder / "peft")
    for who, result in results.items():
        gap = (_adapter(folder / who) - theirs).norm() / (theirs - first).norm()
        stored = sum(file.stat().st_size for file in (folder / who).rglob("*")) / 1e6
        figures = measuring.ratio(results["peft"], result), f"{result.peak:.0f}", f"{stored:.1f}", f"{gap:.1e}"
        measuring.row(WIDTHS, workload, who, f"{statistics.median(result.seconds):.1f}", *figures)


def _adapter(run: Path) -> torch.Tensor:
    weights = safetensors.torch.load_file(run / "adapter/adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["shared", "alpaca"], default=["shared", "alpaca"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--clients", type=int, default=17)
    parser.add_argument("--steps", type=int, default=1, help="of each client in a round")
    parser.add_argument("--turns", type=int, default=3, help="timed rounds")
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {cores()} CPU cores")
    header = "s a round", "times peft (quartiles)", "peak MB", "folder MB", "gap to peft's update"
    measuring.row(WIDTHS, "workload", "who", *header)
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(workload, options, Path(folder))


if __name__ == "__main__":
    main()
