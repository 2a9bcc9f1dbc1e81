"""A pretrained text classifier with LoRA: federated by config alone, beside a plain PyTorch loop on the pooled texts.

The texts are four topics of the fortune program's files (Debian's package `fortunes`). Needs the `lora` and
`huggingface` extras, and downloads the model.
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import torch
import yaml
from hydra.utils import instantiate
from transformers import AutoTokenizer

import simulator

CONF = Path(__file__).parents[1] / "examples" / "conf"
TOPICS = ("computers", "politics", "science", "songs-poems")
Rows = list[tuple[str, str]]


def splits_of(fortunes: Path) -> dict[str, Rows]:
    topics = {
        " ".join(text.split()): topic
        for topic in TOPICS
        for text in (fortunes / topic).read_text(encoding="utf-8").split("\n%\n")
    }
    rows = [row for row in topics.items() if row[0]]
    random.Random(0).shuffle(rows)
    return {"train": rows[len(rows) // 5 :], "test": rows[: len(rows) // 5]}


def federated(splits: dict[str, Rows], seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (texts := Path(folder) / "texts").mkdir()
        for name, rows in splits.items():
            with (texts / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("text", "label"), *rows])
        overrides = f"+experiment=lora_classifier data.path={texts} run_dir={folder}/run seed={seed} device=cpu"
        return float(simulator.run(overrides, config_dir=CONF).summary["test/accuracy"])


def central(splits: dict[str, Rows], seed: int) -> float:
    """With the preset's model and optimiser, and as many samples as its clients train on."""
    preset = yaml.safe_load((CONF / "experiment" / "lora_classifier.yaml").read_text())
    torch.manual_seed(seed)
    model = instantiate(preset["model"], _convert_="all")
    tokenizer = AutoTokenizer.from_pretrained(preset["model"]["model"]["pretrained_model_name_or_path"])

    def batch(rows: Rows) -> dict[str, torch.Tensor]:
        options = {"padding": True, "truncation": True, "max_length": preset["data"]["length"], "return_tensors": "pt"}
        labels = torch.tensor([TOPICS.index(topic) for _, topic in rows])
        return {**tokenizer([text for text, _ in rows], **options), "labels": labels}

    optimizer = torch.optim.AdamW(model.parameters(), preset["local"]["lr"], weight_decay=0)
    train, size = splits["train"], preset["local"]["batch_size"]
    epochs = preset["rounds"] * preset["clients_per_round"] / preset["partition"]["clients"]
    order = torch.cat([torch.randperm(len(train)) for _ in range(int(epochs) + 1)])[: int(epochs * len(train))]
    model.train()
    for rows in order.split(size):
        optimizer.zero_grad()
        model(**batch([train[row] for row in rows])).loss.backward()
        optimizer.step()
    with torch.no_grad():
        test = batch(splits["test"])
        return float((model.eval()(**test).logits.argmax(1) == test["labels"]).float().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    splits = splits_of(arguments.fortunes)
    print({name: len(rows) for name, rows in splits.items()})
    for train in (federated, central):
        start = time.perf_counter()
        print(f"{train.__name__}: accuracy {train(splits, arguments.seed):.3f}, {time.perf_counter() - start:.0f} s")
