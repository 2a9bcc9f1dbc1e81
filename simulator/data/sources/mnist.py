"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from their IDX files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simulator.choices import option
from simulator.data.samples import NEW_RUN, Purpose, Samples, Source
from simulator.data.sources.download import PublicPictures
from simulator.errors import ConfigError, refusing

FILES = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]


class Release(NamedTuple):
    url: str
    torchvision_folder: str
    md5: list[str]
    """Of each of FILES, gzipped."""


RELEASES = {
    "mnist": Release(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "MNIST",
        [
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ],
    ),
    "fashion_mnist": Release(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "FashionMNIST",
        [
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ],
    ),
}


@option("data=mnist,fashion_mnist")
class Mnist(PublicPictures):
    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        files = [self._find(name) for name in FILES]
        return self.source_of({"train": _samples(*files[:2]), "test": _samples(*files[2:])}, classes=10)

    def _find(self, name: str) -> Path:
        release = RELEASES[self.name]
        if self.path is None:
            return self.download(f"{release.url}/{name}.gz", release.md5[FILES.index(name)])
        folders = [f"{release.torchvision_folder}/raw", ".", "raw"]
        # Some unpackers restore the name inside the gzip header, which has a dot before "idx".
        file = self.local_file(folders, [name, f"{name}.gz", name.replace("-idx", ".idx")])
        if file is None:
            raise ConfigError(f"data.path={self.path}: found no {name} or {name}.gz there or in {folders[0]}")
        return file


def _samples(images: Path, labels: Path) -> Samples:
    x, y = _idx(images, dimensions=3), _idx(labels, dimensions=1)
    if len(x) != len(y):
        raise ConfigError(f"{images} holds {len(x)} images, but {labels} holds {len(y)} labels")
    if y.max(initial=0) > 9:
        raise ConfigError(f"{labels}: label {y.max()} is outside 0 to 9")
    return Samples(x[:, None], y.astype(np.int64))


def _idx(file: Path, dimensions: int) -> np.ndarray:
    with refusing(f"{file}: can't be read", OSError, EOFError, zlib.error):
        content = file.read_bytes()
        if content[:2] == b"\x1f\x8b":
            content = gzip.decompress(content)
    start = 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < start:
        raise ConfigError(f"{file}: not an IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise ConfigError(f"{file}: its header promises {math.prod(shape)} bytes, but it holds {len(content) - start}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()
