"""Each parser of ours gives a result or a ConfigError, which is exit status 2, for any damage to a sound file."""

import gzip
import io
import json
import os
import pickle
import random
import re
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import config_of
from PIL import Image

from simulator.errors import ConfigError
from simulator.job.data import read_source, split
from simulator.notes import Notes
from simulator.population.trace import read_trace

TRIES = int(os.environ.get("DAMAGED_FILES", 60))
SCRAPS = [b"", b"\0", b"\xff", b"\n", b"\r", b'"', b",", b";", b" ", b"\t", b"-", b".", b"[", b"]", b"{", b":", b"\x1a"]
SCRAPS += [b"1e999", b"-1", b"0", b"nan", b"Infinity", b"9" * 30, b"\xef\xbb\xbf", "\u0663\xb2".encode(), b"\\ud800"]
SCRAPS += [b"\\u0000", b"\x7f\xff\xff\xff"]
VALUES = [None, True, -1, 0.5, 2**70, 1e300, "", " ", "\0", "\ud800", "a.png", [], [[]], [""], {}, {"a": []}, [0, "a"]]


def with_other_bytes(content, rng):
    at = rng.randrange(len(content) + 1)
    end = at + rng.choice([0, 1, 1, 4, 30])
    words = [match.span() for match in re.finditer(rb"[\w.]+", content)]
    start, stop = rng.choice(words or [(0, 0)])
    return rng.choice(
        [
            content[:at],
            content[:end] + content[at:],
            content[:at] + rng.randbytes(end - at) + content[end:],
            content[:at] + rng.choice(SCRAPS) + content[end:],
            *[content[:start] + rng.choice(SCRAPS) + content[stop:]] * 2,
        ]
    )


def with_another_value(tree, rng):
    if not isinstance(tree, list | dict) or not tree or rng.random() < 0.08:
        return rng.choice(VALUES)
    changed, key = tree.copy(), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    changed[key] = with_another_value(tree[key], rng)
    if rng.random() < 0.05:
        del changed[key]
    return changed


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def leaf(x, y):
    data = {user: {"x": x * 3, "y": y * 3} for user in "uv"}
    return {"users": list(data), "num_samples": [3 * len(x)] * 2, "user_data": data}


def idx(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(k % 3 for k in range(np.prod(shape)))


ROWS = "".join(f'{k}.5,"u{k % 2}",2024-01-{k + 1:02},{k % 3},{k % 2}\n' for k in range(8))
TABLE, CSV = f"a,b,day,site,y\n{ROWS}", "data=csv data.label=y partition.clients=2 data.path"
PICTURE = saved(lambda file: Image.new("RGB", (64, 48), "red").save(file, "png"))
ARRAYS = {"x": np.arange(16.0).reshape(8, 2), "y": np.arange(8) % 2}
ARCHIVE = saved(lambda file: np.savez(file, **ARRAYS))
MNIST = {
    f"{part}-{kind}-ubyte": idx(6, *shape)
    for part in ("train", "t10k")
    for kind, shape in (("labels-idx1", ()), ("images-idx3", (28, 28)))
}
BATCHES = [*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]
BATCH = pickle.dumps({b"labels": [0, 1], b"data": np.zeros((2, 3072), np.uint8)}, 2)
COMMENT = {"target_tokens": [["b", "<EOS>"]], "count_tokens": [[1, 1]]}
# The overrides and the files. The first file is the one to damage.
CASES = {
    "csv": (f"{CSV}=t", {"t": TABLE}),
    "csv with roles": ("data=csv data.label=y data.client=site data.split_by=day data.path=t", {"t": TABLE}),
    "semicolons": (f"{CSV}=t", {"t": TABLE.replace(",", ";").replace(".", ",").encode("utf-16")}),
    "spaces": (f"{CSV}=t", {"t": TABLE.replace(",", " ").replace("site", "a")}),
    "no header": (f"{CSV}=t data.header=false data.label=5", {"t": ROWS}),
    "folder": ("data=csv data.label=y data.path=.", {"a.csv": TABLE, "b.csv": TABLE}),
    "parquet": (
        f"{CSV}=t",
        {"t": saved(lambda file: pq.write_table(pa.table({"a": list("uv" * 4), "y": ARRAYS["y"]}), file))},
    ),
    "leaf numbers": ("data=leaf data.path=t", {"t": leaf([[1, 2.5], [3, 4]], [0, 1])}),
    "leaf windows": ("data=leaf data.path=t", {"t": leaf(["ab", "b "], [" ", "a"])}),
    "leaf posts": ("data=leaf data.path=t", {"t": leaf([["1", "2", "q", "u", "so good"]], [1])}),
    "leaf pictures": ("data=leaf data.path=t data.size=4", {"t": leaf(["a.png"], [1]), "a.png": PICTURE}),
    "leaf comments": ("data=leaf data.path=t", {"t": leaf(["so good"], [{"score": 1}])}),
    "leaf rows of words": ("data=leaf data.path=t", {"t": leaf([[["a", "b"]]], [COMMENT])}),
    "play": ("data=text data.path=t data.length=3", {"t": "Anna:\nto be or not\n\nBERT. that is it, he said\n\n" * 2}),
    "boxes": (
        "data=icdar data.path=. partition.clients=1",
        {f"gt_img_{k}.txt": '8, 8, 60, 30, "word"\n1,2,30,20,###\n' for k in range(4)}
        | {f"img_{k}.png": PICTURE for k in range(4)},
    ),
    "pictures": ("data=image_folder data.path=. partition.clients=1", {f"{k % 2}/{k}.png": PICTURE for k in range(6)}),
    "npz": ("data=npz data.path=t partition.clients=2", {"t": ARCHIVE}),
    "idx labels": ("data=mnist data.path=. partition.clients=2", MNIST),
    "idx gzipped": (
        "data=mnist data.path=. partition.clients=2",
        {f"{name}.gz": gzip.compress(MNIST[name], mtime=0) for name in reversed(MNIST)},
    ),
    "cifar pickles": ("data=cifar10 data.path=. partition.clients=2", dict.fromkeys(BATCHES, BATCH)),
    "cifar binary": ("data=cifar10 data.path=. partition.clients=2", {f"{name}.bin": bytes(3073) for name in BATCHES}),
    "partition": (
        "data=npz data.path=a partition=file partition.path=t",
        {
            "t": {
                "format": 1,
                "source": {"train": 8},
                "train": {"a": [0, 5], "b": [2]},
                "test": {"a": [3], "b": [1]},
                "unseen": ["b"],
            },
            "a": ARCHIVE,
        },
    ),
    "trace": (
        "data=npz data.path=a partition.clients=2 system.trace=t",
        {"t": "client,time,speed,availability\n0,0,1.5,1\n1,0,2,0.5\n1,9,3,0\n", "a": ARCHIVE},
    ),
}


def as_bytes(content):
    content = json.dumps(content) if not isinstance(content, str | bytes) else content
    return content.encode(errors="surrogatepass") if isinstance(content, str) else content


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_is_read_or_refused_in_one_line(case, tmp_path, monkeypatch):
    overrides, files = CASES[case]
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(as_bytes(content))
    config, rng, (name, sound), refusals = config_of(overrides), random.Random(case), next(iter(files.items())), []

    def read():
        data = split(*read_source(config, Notes()), Notes())
        return read_trace(config.system.trace, data, Notes()) if config.system.trace else data

    read()
    for _ in range(TRIES):
        content = with_another_value(sound, rng) if isinstance(sound, dict) and rng.random() < 0.7 else None
        for _ in range(rng.randint(1, 3) if content is None else 0):
            content = with_other_bytes(as_bytes(sound if content is None else content), rng)
        (tmp_path / name).write_bytes(as_bytes(content))
        try:
            read()
        except ConfigError as error:
            refusals.append(str(error))
    assert refusals
    assert [message for message in refusals if "\n" in message] == []
