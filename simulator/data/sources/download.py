"""Finding a published data set: in the user's folder, or in a cache that is filled by checked downloads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from simulator.choices import Range, Reasons
from simulator.data.files.cache import cache_folder
from simulator.data.reader import Reader
from simulator.data.samples import Samples, Source
from simulator.errors import ConfigError, refusing


@dataclass(frozen=True)
class PublicData(Reader):
    path: str | None

    @property
    def has_official_split(self) -> bool:
        return True

    def local_file(self, folders: Iterable[str], names: list[str]) -> Path | None:
        """The first of `names` that lies in one of `folders` under `data.path`."""
        root = Path(self.path or "").expanduser()
        if not root.is_dir():
            raise ConfigError(f"data.path={self.path}: {'is a file, not a' if root.exists() else 'no such'} folder")
        return next((file for folder in folders for name in names if (file := root / folder / name).is_file()), None)

    def download(self, url: str, md5: str) -> Path:
        """The cached copy of `url`. Only a whole file with the publisher's checksum enters the cache."""
        import pooch

        cache = cache_folder() / self.name
        name = url.rsplit("/", 1)[1]
        pooch.get_logger().setLevel("WARNING")
        advice = "If you have the files, name their folder with data.path"
        with refusing(f"data={self.name}: can't download {url} into {cache}", OSError, ValueError, advice=advice):
            downloader = pooch.HTTPDownloader(progressbar=True, timeout=30)
            return Path(pooch.retrieve(url, f"md5:{md5}", name, cache, downloader=downloader))


@dataclass(frozen=True)
class PublicPictures(PublicData):
    resplit: Annotated[float, Range(above=0, below=1)] | None
    """If it is given, both splits are pooled, and this share of each client's samples is its test data."""

    @property
    def has_official_split(self) -> bool:
        return self.resplit is None

    def source_of(self, splits: dict[str, Samples], classes: int) -> Source:
        if self.resplit is None:
            return Source(splits, classes)
        x, y = (np.concatenate([getattr(own, name) for own in splits.values()]) for name in "xy")
        return Source({"train": Samples(x, y)}, classes, self.resplit, cuts_each_client=True)

    def without_effect(self, run: Any) -> Reasons:
        return super().without_effect(run) | ({"data.seed": False} if self.resplit else {})
