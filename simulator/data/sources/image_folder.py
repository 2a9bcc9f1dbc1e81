"""Pictures in a folder for each class, which may lie under folders for clients and for splits, in either order."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

from simulator.choices import Fraction, option
from simulator.data.files import cache
from simulator.data.files.folders import files_under, left_out
from simulator.data.files.pictures import Decoding, is_picture, opened
from simulator.data.lazy import Features
from simulator.data.reader import NEW_RUN, SPLITS, OwnData, Purpose
from simulator.data.samples import Samples, Source
from simulator.errors import ConfigError


@option("data=image_folder")
class ImageFolder(OwnData):
    path: str
    size: int | tuple[int, ...] | Literal["auto"]
    channels: Literal["auto", 1, 3]
    positive: str | None
    test_fraction: Fraction

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        root = Path(self.path).expanduser()
        everything = files_under(root)
        files = list(filter(is_picture, everything))
        if not files:
            raise ConfigError(f"data.path={self.path}: holds no picture")
        splits, clients, labels = _levels(root, files)
        x, notes = self._decoded(files)
        notes += left_out([file for file in everything if not is_picture(file)], "pictures")
        samples = Samples(x, labels, clients)
        by_split = {"train": samples} if splits is None else {str(k): samples[splits == k] for k in np.unique(splits)}
        return Source(by_split, None, self.test_fraction, notes=tuple(notes), positive=self.positive)

    def _decoded(self, files: list[Path]) -> tuple[Features, list[str]]:
        """From the cache, unless a file's name, size or time, or a setting, has changed."""
        try:
            stamps = [(str(file.absolute()), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
        except OSError as error:
            raise ConfigError(f"{error.filename}: can't be read: {error.strerror}") from None
        key = hashlib.sha256(json.dumps([1, self.size, self.channels, stamps]).encode()).hexdigest()
        entry = cache.cache_folder() / "arrays" / f"{key}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, ConfigError):
            known = json.loads(entry.read_text())
            x = cache.Mapped(entry.with_name(known["file"]), tuple(known["shape"]), np.dtype(np.uint8)).features()
            if len(x) == len(files):
                return x, known["notes"]
        decoding, notes = Decoding.choose(self.size, self.channels, len(files), lambda k: opened(files[k]))
        mapped = cache.cached(decoding.chunks(len(files), lambda k: opened(files[k])))
        described: dict[str, Any] = {"file": mapped.path.name, "shape": mapped.shape, "notes": notes}
        with contextlib.suppress(OSError):
            entry.write_text(json.dumps(described))
        return mapped.features(), notes


def _levels(root: Path, files: list[Path]) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray]:
    """Each picture's split, client and class, where there are folders for them."""
    paths = [file.relative_to(root).parts[:-1] for file in files]
    depth = int(np.bincount(list(map(len, paths))).argmax())
    if odd := next((file for file, path in zip(files, paths, strict=True) if len(path) != depth or not depth), None):
        raise ConfigError(f"{odd}: every picture must lie in a folder for its class, and as deep as the others")
    *outer, labels = (np.array(names) for names in zip(*paths, strict=True))
    splits = clients = None
    for names in outer:
        distinct, inverse = np.unique(names, return_inverse=True)
        named = np.array([SPLITS.get(name.lower(), "") for name in distinct])
        if splits is None and all(named):
            splits = named[inverse]
        elif any(named):
            raise ConfigError(
                f"{root}: the folder {distinct[named == ''][0]} is no split, but {distinct[named != ''][0]} is"
            )
        elif clients is None:
            clients = names
        else:
            raise ConfigError(f"{files[0]}: lies under more folders than those for a split, a client and a class")
    if all(name.lower() in SPLITS for name in np.unique(labels)):
        raise ConfigError(f"{files[0]}: lies in a split's folder, which needs a folder for each class")
    numbered = all(
        name.isascii() and name.isdigit() and name == str(int(name)) and len(name) < 19 for name in set(labels)
    )
    return splits, clients, labels.astype(np.int64) if numbered else labels
