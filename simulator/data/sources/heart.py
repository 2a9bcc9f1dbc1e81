"""UCI's Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano), as FLamby prepares it (arXiv 2210.04620).

Each of four hospitals is a client. Three columns with many gaps are left out, and then every row with a gap.
"""

from pathlib import Path

import numpy as np

from simulator.choices import option
from simulator.data.files.decoding import read_text
from simulator.data.samples import NEW_RUN, Purpose, Samples, Source
from simulator.data.sources.download import PublicData
from simulator.errors import ConfigError, refusing

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease"
MD5 = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}
COLUMNS, KEPT, MOST_BYTES = 14, [*range(10), 13], 2**24
LEVELS = {2: (2, 3, 4), 6: (1, 2)}
"""Of chest pain and the resting ECG, less the first of each."""
TRAINING_SHARE, SPLIT_SEED = 0.66, 43


@option("data=heart")
class Heart(PublicData):
    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        tables = {site: _table(self._find(site)) for site in MD5}
        table = np.concatenate(list(tables.values()))
        flags = [table[:, [column]] == levels for column, levels in LEVELS.items()]
        x = np.concatenate([np.delete(table, [*LEVELS, -1], 1), *flags], 1, dtype=np.float32)
        sites = np.repeat(list(tables), list(map(len, tables.values())))
        samples = Samples(x, (table[:, -1] > 0).astype(np.int64), sites)
        trains = np.concatenate([_trains(own[:, -1] > 0) for own in tables.values()])
        return Source({"train": samples[trains], "test": samples[~trains]}, classes=2)

    def _find(self, site: str) -> Path:
        name = f"processed.{site}.data"
        if self.path is None:
            return self.download(f"{URL}/{name}", MD5[site])
        if (file := self.local_file(["."], [name])) is None:
            raise ConfigError(f"data.path={self.path}: found no {name} there")
        return file


def _table(file: Path) -> np.ndarray:
    """Its complete rows, with the diagnosis last."""
    lines = list(filter(str.strip, read_text(file, MOST_BYTES).replace("?", "nan").splitlines()))
    with refusing(f"{file}: is not UCI's file of {COLUMNS} numbers a line, with ? for a gap", ValueError):
        table = np.array([line.split(",") for line in lines], float).reshape(len(lines), COLUMNS)[:, KEPT]
    if len(table := table[np.isfinite(table).all(1)]) < 3:
        raise ConfigError(f"{file}: has {len(table)} complete rows, too few to split")
    return table


def _trains(is_ill: np.ndarray) -> np.ndarray:
    """Which of a hospital's rows FLamby trains on."""
    from sklearn.model_selection import train_test_split

    rows, strata = np.arange(len(is_ill)), is_ill if np.bincount(is_ill, minlength=2).min() > 2 else None
    return np.isin(rows, train_test_split(rows, train_size=TRAINING_SHARE, random_state=SPLIT_SEED, stratify=strata)[0])
