"""Small files in place of those that the manual downloads, or that its reader brings."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import language_models
import numpy as np
from PIL import Image

from simulator.data.sources import heart, mnist

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "distilbert/distilgpt2": "gpt2",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}
TORCHVISION = """
import torch

def SVHN(root, split="train"):
    seeded = torch.Generator().manual_seed(len(split))
    return torch.utils.data.TensorDataset(torch.rand(200, 3, 4, 4, generator=seeded), torch.arange(200) % 10)
"""


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def table(header, rows):
    return "".join(f"{','.join(map(str, row))}\n" for row in [*filter(None, [header]), *rows])


def published_sets(folder):
    """MNIST's files and the hospitals', by the names that their publishers give them."""
    rng = np.random.default_rng(0)
    arrays = [each for n in (600, 100) for each in (rng.integers(256, size=(n, 28, 28)), np.arange(n) % 10)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(mnist.FILES, arrays, strict=True):
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx(array.astype(np.uint8)), 1))
    for site in heart.MD5:
        rows = [
            [*rng.integers(1, 5, 6), rng.integers(3), *rng.random(3).round(2), "?", "?", "?", k % 2] for k in range(30)
        ]
        write(folder / f"processed.{site}.data", table((), rows))
    return folder


def readers_files(folder: Path, text: str, published):
    """Those that a page's `text` names."""
    rng = np.random.default_rng(0)

    def words(count):
        return " ".join(rng.choice(language_models.WORDS, count))

    def topics():
        return table(["text", "label"], ([words(8), k % 4] for k in range(60)))

    talks = ({"user": f"u{k % 3}", "prompt": words(4), "completion": words(2)} for k in range(30))
    files = {
        "chats.jsonl": "\n".join(map(json.dumps, talks)),
        "shakespeare.txt": "".join(
            f"{name}:\n{words(60)}\n\n" for name in [f"Citizen {c}" for c in "ABCDEFGHIJKL"] * 2
        ),
        "torchvision/__init__.py": "",
        "torchvision/datasets.py": TORCHVISION,
        **{f"texts/{name}.txt": words(400) for name in "ab"},
        **{f"topics/{name}.csv": topics() for name in ("train", "test")},
        **{f"icdar2013/{split}/gt_{k}.txt": '8, 8, 60, 30, "word"\n' for split in ("train", "test") for k in range(4)},
    }
    pictures = ["street.jpg", "more/shop.jpg", *(f"pictures/{('cat', 'dog')[k % 2]}/{k}.jpg" for k in range(40))]
    pictures += [f"icdar2013/{split}/{k}.jpg" for split in ("train", "test") for k in range(4)]
    for name in (name for name in (*files, *pictures) if name.partition("/")[0] in text):
        write(folder / name, files.get(name, ""))
        if name in pictures:
            Image.fromarray(rng.integers(255, size=(64, 96, 3), dtype="u1")).save(folder / name)
    for name, kind in MODELS.items() if "lora" in text else ():
        shutil.copytree(published(kind), folder / name)
