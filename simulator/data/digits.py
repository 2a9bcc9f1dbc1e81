"""1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), which scikit-learn ships."""

from dataclasses import dataclass

import numpy as np

from simulator.data.reader import Reader, Samples, Source


@dataclass(frozen=True)
class Digits(Reader):
    test_fraction: float

    def read(self) -> Source:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images[:, None] / 16).astype(np.float32)
        return Source({"train": Samples(images, digits.target)}, classes=10, test_fraction=self.test_fraction)
