"""A published model's files, and loading them so that the processes of a node share one copy."""

import contextlib
import functools
import hashlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from simulator.data.files.cache import cache_folder, caching
from simulator.errors import ConfigError, refusing

STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16"}
BESIDE_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHTS = "model*.safetensors", "pytorch_model*.bin"


@functools.cache
def folder_of(name: str, revision: str | None) -> Path:
    """A folder of the user's, or that of a model on the Hugging Face hub, which is downloaded once."""
    from huggingface_hub import snapshot_download

    if (path := Path(name).expanduser()).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        if not (path / "config.json").is_file():
            raise ConfigError(f"model.pretrained={name}: is no folder with a model's config.json")
        return path
    for weights in WEIGHTS:
        with refusing(f"model.pretrained={name}: no such folder, and the hub doesn't give it"), _bars_on_a_terminal():
            wanted = [*BESIDE_WEIGHTS, weights]
            path = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
        if weight_files(path):
            break
    return path


def _bars_on_a_terminal() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if sys.stderr.isatty() else quietly()


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS)), [])


def hash_of_model(folder: Path) -> str:
    hashes = (hash_of_file(file) for file in (folder / "config.json", *weight_files(folder)))
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]


def hash_of_file(file: Path) -> str:
    facts = file.stat()
    return _hash_of_version(file.resolve(), facts.st_ino, facts.st_size, facts.st_ctime_ns)


@functools.cache
def _hash_of_version(file: Path, *version: int) -> str:
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):
        return file.name  # The hub's cache names a large file by this very hash.
    digest = hashlib.sha256()
    with file.open("rb") as opened:
        while block := opened.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def load(kind: Any, folder: Path, dtype: torch.dtype, is_shared: bool, **more: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lack.

    `transformers` maps a file's weights without copying them, if they have the type that is wanted. So for a model that
    `is_shared`, others are converted once, into the cache.
    """

    def read(source: Path) -> tuple[Any, set[str]]:
        model, report = kind.from_pretrained(
            source, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **more
        )
        return model, {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}

    def convert(into: Path) -> None:
        with torch.random.fork_rng([]):
            model, new = read(folder)
        model.save_pretrained(into, state_dict={n: w for n, w in model.state_dict().items() if n not in new})

    with quietly():
        if is_shared and _types_in(folder) != {STORED_AS[dtype]}:
            name = f"{hash_of_model(folder)}-{kind.__name__}-{more.get('num_labels', 0)}-{STORED_AS[dtype]}"
            return read(made_once(name, convert))
        return read(folder)


def _types_in(folder: Path) -> set[str]:
    found = set()
    for path in folder.glob(WEIGHTS[0]):
        with safetensors.safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (not a dictionary)
    return {name for name in found if "F" in name}


def made_once(name: str, make: Callable[[Path], None]) -> Path:
    """A model's folder in the cache. It is there whole or not at all, also if several processes make it at once."""
    if not (path := cache_folder() / "models" / name).exists():
        with caching(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as partial:
                make(made := Path(partial, name))
                with contextlib.suppress(OSError):
                    made.rename(path)
    return path


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bars and reports of `transformers`, which every rank would print for every build."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
