"""Synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks" (arXiv 1812.06127).

Each client labels its own Gaussian features with its own linear model. As in the authors' generator, alpha and beta
are standard deviations, and alpha shifts all ten logits alike, so that it changes no label.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from simulator.choices import Fraction, Range, Reasons, option
from simulator.data.reader import NEW_RUN, Purpose, Reader
from simulator.data.samples import Samples, Source
from simulator.randomness import generator

FEATURES, CLASSES = 60, 10
DEVIATIONS = np.arange(1, FEATURES + 1) ** -0.6
# A client has 450 samples on average, or 110 kB.
MOST_CLIENTS, WIDEST = 100_000, 1e30


@option("data=synthetic")
class Synthetic(Reader):
    alpha: Annotated[float, Range(0, WIDEST)]
    beta: Annotated[float, Range(0, WIDEST)]
    iid: bool
    labels: Literal["argmax", "softmax"]
    """Whether a label is the largest logit's, or drawn by the logits' softmax."""
    clients: Annotated[int, Range(1, MOST_CLIENTS)]
    test_fraction: Fraction

    is_generated = True

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        features, labels = zip(*map(self._client, range(self.clients)), strict=True)
        return _source(features, labels, self.test_fraction)

    def _client(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        rng = generator(self.seed, "synthetic", client)
        size = 50 + int(rng.lognormal(4, 2))
        if self.iid:
            model = generator(self.seed, "synthetic model").normal(size=(FEATURES + 1, CLASSES))
            centre = np.zeros(FEATURES)
        else:
            model = rng.normal(rng.normal(0, self.alpha), 1, (FEATURES + 1, CLASSES))
            centre = rng.normal(rng.normal(0, self.beta), 1, FEATURES)
        x = rng.normal(centre, DEVIATIONS, (size, FEATURES))
        logits = x @ model[:-1] + model[-1]
        if self.labels == "softmax":
            logits += rng.gumbel(size=logits.shape)  # The largest is then a draw from the softmax.
        return x.astype(np.float32), logits.argmax(1)

    def without_effect(self, run: Any) -> Reasons:
        return super().without_effect(run) | {"data.alpha data.beta": self.iid and "data.iid is true"}


@option("data=pfedme_synthetic")
class PFedMeSynthetic(Reader):
    """Dinh et al. (arXiv 2006.08848) seeded their generator. With data.seed=0, these draws in this order are theirs."""

    test_fraction: Fraction

    is_generated = True

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        rng, clients, features, labels = np.random.RandomState(self.seed % 2**32), 100, [], []
        sizes = 5 * (rng.lognormal(4, 2, clients).astype(int) + 50)
        weight_means, offsets = rng.normal(0, 0.5, (2, clients))
        centres = rng.normal(offsets[:, None], 1, (clients, FEATURES))
        for size, mean, centre in zip(sizes, weight_means, centres, strict=True):
            model, x = rng.normal(mean, 1, (FEATURES + 1, CLASSES)), rng.normal(centre, DEVIATIONS, (size, FEATURES))
            features.append(x.astype(np.float32))
            labels.append((x @ model[:-1] + model[-1]).argmax(1))
        return _source(features, labels, self.test_fraction)


def _source(features: Sequence[np.ndarray], labels: Sequence[np.ndarray], test_fraction: float) -> Source:
    """From each client's samples, of which the last are its test data."""
    sizes = [len(y) for y in labels]
    everything = Samples(np.concatenate(features), np.concatenate(labels), np.arange(len(sizes)).repeat(sizes))
    trains = np.concatenate([np.arange(n) < int((1 - test_fraction) * n) for n in sizes])
    return Source({"train": everything[trains], "test": everything[~trains]}, classes=CLASSES)
