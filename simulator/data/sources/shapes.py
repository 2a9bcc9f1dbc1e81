"""Made-up pictures of discs, squares and diamonds, with a mask for each. Outlines have the ignored label."""

from typing import Annotated

import numpy as np

from simulator.choices import Fraction, Range, option
from simulator.data.masks import IGNORED
from simulator.data.reader import NEW_RUN, Purpose, Reader
from simulator.data.samples import Samples, Source
from simulator.randomness import generator

SIDE, RADII, NOISE = 24, (4.0, 7.0), 0.1
MOST_PICTURES = 1_000_000
# For the classes from 1 on: the norm whose ball is the shape, a factor that evens their areas, and its usual colour.
KINDS = ((2, 1.0, (0.8, 0.3, 0.3)), (np.inf, 0.89, (0.3, 0.8, 0.3)), (1, 1.25, (0.3, 0.3, 0.8)))


@option("data=shapes")
class Shapes(Reader):
    pictures: Annotated[int, Range(1, MOST_PICTURES)]
    test_fraction: Fraction

    task = "segmentation"
    is_generated = True

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        x, y = np.empty((self.pictures, 3, SIDE, SIDE), np.uint8), np.empty((self.pictures, SIDE, SIDE), np.uint8)
        for number in range(self.pictures):
            x[number], y[number] = _picture(generator(self.seed, "shapes", number))
        return Source({"train": Samples(x, y)}, test_fraction=self.test_fraction)


def _picture(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    pixels, mask = np.full((SIDE, SIDE, 3), rng.uniform(0.1, 0.5)), np.zeros((SIDE, SIDE), np.uint8)
    for kind in rng.integers(len(KINDS), size=rng.integers(1, 4)):
        (norm, factor, colour), centre = KINDS[kind], rng.uniform(RADII[0], SIDE - RADII[0], (2, 1, 1))
        beyond = np.linalg.norm(np.indices(mask.shape) - centre, norm, 0) - factor * rng.uniform(*RADII)
        pixels[beyond < 0], mask[beyond < 0] = rng.normal(colour, NOISE), kind + 1
        mask[np.abs(beyond) < 0.5] = IGNORED
    return (255 * rng.normal(pixels, NOISE).clip(0, 1)).transpose(2, 0, 1), mask
