"""Text as words: a vocabulary of the commonest ones, and texts as rows of ids or as bags of words."""

import re
import unicodedata
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simulator.data.federated import hash_of
from simulator.data.files import cache
from simulator.data.lazy import Features, Lazy

PADDING, UNKNOWN = "<PAD>", "<UNK>"
"""Their ids are 0 and 1."""
WORD = re.compile(r"\w+(?:['\u2019]\w+)*|[^\w\s]")


def words_of(text: str) -> list[str]:
    """In lower case. Each punctuation mark is a word."""
    return WORD.findall(unicodedata.normalize("NFC", text).lower())


class Texts:
    """Gathers texts of words, and numbers the words once all are known."""

    def __init__(self) -> None:
        self._numbers = {PADDING: 0, UNKNOWN: 1}
        self._words, self._ends = array("i"), array("q", [0])

    def add(self, words: Iterable[str]) -> None:
        self._words.extend(self._numbers.setdefault(word, len(self._numbers)) for word in words)
        self._ends.append(len(self._words))

    def numbered(
        self, size: int, counts: np.ndarray, known: list[str] | None = None
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """All ids end to end, the offsets [texts + 1], and the `size` commonest words of the texts that count.

        The `known` words of a trained model take the place of those.
        """
        words, found, offsets = list(self._numbers), np.asarray(self._words), np.asarray(self._ends)
        if known:
            places = {word: place for place, word in enumerate(known)}
            return np.array([places.get(word, 1) for word in words], np.int32)[found], offsets, known
        uses = np.bincount(found[counts.repeat(np.diff(offsets))], minlength=len(words))
        used = (np.flatnonzero(uses[2:]) + 2).tolist()
        kept = [0, 1, *sorted(used, key=lambda number: (-uses[number], words[number]))][:size]
        ids = np.ones(len(words), np.int32)
        ids[kept] = np.arange(len(kept))
        return ids[found], offsets, [words[number] for number in kept]


def padded(ids: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
    """The first `length` ids of each text [N, length]."""
    lengths = np.minimum(np.diff(offsets), length)
    rows = np.zeros((len(lengths), length), np.int32)
    rows[np.arange(length) < lengths[:, None]] = ids[_ranges(offsets[:-1], lengths)]
    return rows


@dataclass(frozen=True)
class Bags:
    """How often each text has each word. Nearly all counts are 0, so those of many texts are made batch by batch."""

    ids: np.ndarray
    offsets: np.ndarray
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)

    @cached_property
    def digest(self) -> str:
        return hash_of(self.ids, self.offsets, np.array(self.shape))

    def load(self, numbers: np.ndarray) -> np.ndarray:
        starts = self.offsets[numbers.ravel()]
        lengths = self.offsets[numbers.ravel() + 1] - starts
        counts = np.zeros((numbers.size, *self.shape), self.dtype)
        np.add.at(counts, (np.arange(numbers.size).repeat(lengths), self.ids[_ranges(starts, lengths)]), 1)
        return counts.reshape(*numbers.shape, *self.shape)

    def features(self) -> Features:
        lazy = Lazy(self, np.arange(len(self.offsets) - 1))
        return lazy if len(lazy) * self.shape[0] * self.dtype.itemsize > cache.IN_MEMORY // 4 else np.asarray(lazy)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.asarray((starts - np.cumsum(lengths) + lengths).repeat(lengths) + np.arange(lengths.sum()))
