"""Checkpoints on disk: finding, checking, committing and pruning them. docs/files.md describes the format."""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simulator.errors import ConfigError
from simulator.notes import WARNING
from simulator.runs import migrate
from simulator.runs.files import replace_file, sync, writing

FORMAT = 1
MANIFEST, SERVER, SHARED = "checkpoint.json", "server.safetensors", "shared"


class Damaged(Exception):
    """What is wrong with a checkpoint."""


class Lost(ConfigError):
    """A run has lost the files that it would go on from. The rest of its sweep can still run."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def round(self) -> int:
        return int(self.manifest["round"])

    @property
    def revision(self) -> int:
        return int(self.manifest["revision"])

    @property
    def is_old(self) -> bool:
        return bool(self.manifest["is_old"])

    @property
    def saved_round(self) -> int:
        """Of the run's saved model: under early stopping, the best so far."""
        return int(self.manifest.get("standing", {}).get("best", self.manifest)["round"])

    @property
    def used_kernels(self) -> bool:
        return bool(self.manifest.get("kernels"))

    def file(self, name: str) -> Path:
        """A file that the manifest lists: its own, or one that it shares with other checkpoints."""
        return self.path / name if name == SERVER else self.path.parent / SHARED / name

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ConfigError(f"{path}: has format {manifest['format']}, which needs a newer fedstack than this")
            if manifest.pop("sha256") != _digest(manifest):
                raise Damaged(f"{MANIFEST} fails its checksum")
        except OSError as error:
            raise Damaged(f"{MANIFEST}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{MANIFEST} is cut short or garbled") from None
        return cls(path, migrate.manifest(manifest))

    def verify(self) -> None:
        for name, expected in self.manifest["files"].items():
            digest = hashlib.sha256()
            try:
                with self.file(name).open("rb") as file:
                    while block := file.read(2**22):
                        digest.update(block)
            except OSError as error:
                raise Damaged(f"{name}: {error.strerror}") from None
            if digest.hexdigest() != expected:
                raise Damaged(f"{name} fails its checksum")


def committed(root: Path) -> list[Path]:
    """Newest first. A checkpoint gets such a name only once it is whole."""
    paths = [path for path in root.glob("round-*") if re.fullmatch(r"round-\d+", path.name)]
    return sorted(paths, key=_round_of, reverse=True)


def newest_usable(root: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """None if there has never been a checkpoint. If there are only damaged ones, that is an error."""
    faults: list[str] = []
    for path in committed(root):
        try:
            checkpoint = Checkpoint.read(path)
            checkpoint.verify()
        except Damaged as fault:
            faults.append(f"{path.name} is damaged ({fault})")
            continue
        if faults:
            warn(f"{WARNING}checkpoint {'; '.join(faults)}; falling back to {path.name}")
        return checkpoint
    if faults:
        raise Lost(f"{root}: no checkpoint is usable: {'; '.join(faults)}")
    return None


def of_saved_model(root: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The best round's under early stopping, unless it is gone. Otherwise the newest."""
    newest = newest_usable(root, warn)
    if newest and newest.saved_round != newest.round:
        with contextlib.suppress(Damaged):
            (best := Checkpoint.read(_path_of(root, newest.saved_round))).verify()
            return best
    return newest


def set_aside_after(root: Path, round_number: int) -> None:
    """Rename the damaged checkpoints that a resumed run will write again."""
    for path in committed(root):
        if _round_of(path) > round_number:
            names = (path.with_name(f"{path.name}.damaged{attempt or ''}") for attempt in itertools.count())
            with writing(path):
                path.rename(next(name for name in names if not name.exists()))


def write_shared(root: Path, name: str, content: bytes) -> dict[str, str]:
    """Write a file that later checkpoints may list too, and give its entry for their manifests."""
    with writing(root / SHARED):
        (root / SHARED).mkdir(parents=True, exist_ok=True)
    replace_file(root / SHARED / name, content)
    return {name: hashlib.sha256(content).hexdigest()}


def commit(root: Path, manifest: dict[str, Any], server: bytes) -> None:
    """The checkpoint appears in one rename, after all of it is on the disk."""
    manifest = {
        "format": FORMAT,
        **manifest,
        "files": {SERVER: hashlib.sha256(server).hexdigest(), **manifest["files"]},
    }
    path = _path_of(root, manifest["round"])
    partial = _partial(path)
    try:
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            replace_file(partial / SERVER, server)
            replace_file(partial / MANIFEST, json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1) + "\n")
            partial.rename(path)
            sync(root)
            sync(root.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def prune(root: Path, keep: int) -> None:
    """Remove the older checkpoints but the best round's, what only they needed, and what a kill left half written."""
    paths = committed(root)
    kept = set(paths[:keep])
    for path in paths[:keep]:
        with contextlib.suppress(Damaged):
            kept |= {_path_of(root, Checkpoint.read(path).saved_round)} & set(paths)
    with writing(root):
        for leftover in root.glob(".round-*.partial"):
            shutil.rmtree(leftover)
        for path in set(paths) - kept:
            shutil.rmtree(path.rename(_partial(path)))
        # While a kept manifest can't be read, what it needs is unknown, and everything stays.
        with contextlib.suppress(Damaged):
            needed = {name for path in kept for name in Checkpoint.read(path).manifest["files"]}
            for file in (*root.glob(f"{SHARED}/clients-*.safetensors"), *root.glob(f"{SHARED}/.*.partial")):
                if file.name not in needed:
                    file.unlink()


def _path_of(root: Path, round_number: int) -> Path:
    return root / f"round-{round_number:06d}"


def _round_of(path: Path) -> int:
    return int(path.name.removeprefix("round-"))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, separators=(",", ":")).encode()).hexdigest()
