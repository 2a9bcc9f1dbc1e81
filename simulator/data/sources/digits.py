"""1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), which scikit-learn ships."""

import importlib.util
from pathlib import Path

import numpy as np

from simulator.choices import Fraction, option
from simulator.data.reader import NEW_RUN, Purpose, Reader
from simulator.data.samples import Samples, Source
from simulator.errors import require
from simulator.randomness import generator


@option("data=digits")
class Digits(Reader):
    test_fraction: Fraction
    rotations: tuple[int, ...] | None
    """In degrees. The pictures are dealt to a client for each, as in Rotated MNIST."""

    def __post_init__(self) -> None:
        are_apart = self.rotations is None or 0 < len(self.rotations) == len(set(self.rotations))
        require(are_apart, "data.rotations", list(self.rotations or ()), "null, or different angles")

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        pixels, labels = _table()
        images = (pixels.reshape(-1, 1, 8, 8) / 16).astype(np.float32)
        angles = None
        if self.rotations:
            from scipy.ndimage import rotate

            angles = generator(self.seed, "rotations").permutation(np.resize(self.rotations, len(labels)))
            for angle in self.rotations:
                images[angles == angle] = rotate(images[angles == angle], angle, (2, 3), reshape=False, order=1)
        return Source({"train": Samples(images, labels, angles)}, classes=10, test_fraction=self.test_fraction)


def _table() -> tuple[np.ndarray, np.ndarray]:
    """Importing scikit-learn takes over a second, so its file is read directly while that stays where it is."""
    package = importlib.util.find_spec("sklearn")
    if package and package.origin and (file := Path(package.origin).parent / "datasets/data/digits.csv.gz").is_file():
        table = np.loadtxt(file, np.int64, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
