"""CIFAR-10 and CIFAR-100 (Krizhevsky), from the Python or the binary version, unpacked or not."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from simulator.choices import option
from simulator.data.samples import NEW_RUN, Purpose, Samples, Source
from simulator.data.sources.download import PublicPictures
from simulator.errors import ConfigError, refusing

PIXELS = 3 * 32 * 32


class Release(NamedTuple):
    url: str
    md5: str
    classes: int
    folders: list[str]
    batches: dict[str, list[str]]
    label_key: str
    label_bytes: int
    """Before each image in the binary version; the last of them is the fine label."""


RELEASES = {
    "cifar10": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        10,
        ["cifar-10-batches-py", "cifar-10-batches-bin"],
        {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]},
        "labels",
        1,
    ),
    "cifar100": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        100,
        ["cifar-100-python", "cifar-100-binary"],
        {"train": ["train"], "test": ["test"]},
        "fine_labels",
        2,
    ),
}


@option("data=cifar10,cifar100")
class Cifar(PublicPictures):
    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        release = RELEASES[self.name]
        with refusing(f"data.path={self.path}: can't be read", OSError, EOFError, tarfile.TarError, zlib.error):
            files = self._files(release, [name for names in release.batches.values() for name in names])
        splits = {}
        for split, names in release.batches.items():
            x, y = zip(*(_batch(release, *files[name]) for name in names), strict=True)
            splits[split] = Samples(np.concatenate(x), np.concatenate(y))
        return self.source_of(splits, release.classes)

    def _files(self, release: Release, names: list[str]) -> dict[str, tuple[Path, bytes]]:
        """Each batch's path and content."""
        if self.path is None:
            return _unpack(self.download(release.url, release.md5), names)
        found = {name: self.local_file([*release.folders, "."], [name, f"{name}.bin"]) for name in names}
        missing = [name for name, file in found.items() if file is None]
        if not missing:
            return {name: (file, file.read_bytes()) for name, file in found.items() if file is not None}
        packed = release.url.rsplit("/", 1)[1]
        archive = self.local_file(["."], [packed, packed.replace("python", "binary")])
        if archive is None:
            raise ConfigError(
                f"data.path={self.path}: found no {missing[0]} there or in {release.folders[0]}, and no {packed}"
            )
        return _unpack(archive, names)


def _unpack(archive: Path, names: list[str]) -> dict[str, tuple[Path, bytes]]:
    files = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if name.removesuffix(".bin") in names and (stream := tar.extractfile(member)):
                files[name.removesuffix(".bin")] = (archive / name, stream.read())
    if missing := [name for name in names if name not in files]:
        raise ConfigError(f"{archive}: holds no {missing[0]}")
    return files


def _batch(release: Release, file: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    with refusing(f"{file}: not a whole CIFAR-{release.classes} batch"):
        if file.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, release.label_bytes + PIXELS)
            x, y = records[:, release.label_bytes :], records[:, release.label_bytes - 1]
        else:
            batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            x, y = np.asarray(batch["data"]), np.asarray(batch[release.label_key])
        x = x.reshape(len(y), 3, 32, 32)
        if x.dtype != np.uint8 or y.dtype.kind not in "iu" or y.min() < 0 or y.max() >= release.classes:
            raise ValueError(f"expected bytes for pixels, and labels from 0 to {release.classes - 1}")
    return x, y.astype(np.int64)


class _ArraysOnly(pickle.Unpickler):
    """The Python version is pickled. This loads its arrays, and refuses to call anything else."""

    def find_class(self, module: str, name: str) -> Any:
        array = np.empty(0)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy", "_reconstruct"): array.__reduce__()[0],
            ("numpy", "_frombuffer"): array.__reduce_ex__(5)[0],
            ("_codecs", "encode"): str.encode,
        }
        if (found := allowed.get((module.split(".")[0], name))) is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return found
