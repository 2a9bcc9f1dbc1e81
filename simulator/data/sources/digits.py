"""1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), which scikit-learn ships."""

import importlib.util
from pathlib import Path

import numpy as np

from simulator.choices import Fraction, option
from simulator.data.reader import NEW_RUN, Purpose, Reader
from simulator.data.samples import Samples, Source


@option("data=digits")
class Digits(Reader):
    test_fraction: Fraction

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        pixels, labels = _table()
        images = (pixels.reshape(-1, 1, 8, 8) / 16).astype(np.float32)
        return Source({"train": Samples(images, labels)}, classes=10, test_fraction=self.test_fraction)


def _table() -> tuple[np.ndarray, np.ndarray]:
    """Importing scikit-learn takes over a second, so its file is read directly while that stays where it is."""
    package = importlib.util.find_spec("sklearn")
    if package and package.origin and (file := Path(package.origin).parent / "datasets/data/digits.csv.gz").is_file():
        table = np.loadtxt(file, np.int64, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
