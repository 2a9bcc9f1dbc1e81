"""Texts as the features of a classifier: rows of token ids, or counts of the commonest words."""

import re
import unicodedata
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from simulator.data.columns import ranges
from simulator.data.federated import hash_of
from simulator.data.files import cache
from simulator.data.lazy import Features, Lazy
from simulator.data.reader import Reader
from simulator.data.samples import Purpose
from simulator.data.sources.tokens import Tokens, check_room, tokenized
from simulator.notes import Notes

PADDING, UNKNOWN = "<PAD>", "<UNK>"
"""Their ids are 0 and 1."""
WORD = re.compile(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
LENGTH, VOCABULARY = 80, 10_000
NO_ID = -1
"""It fills up texts where every id may be a text's last."""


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
    rows[np.arange(length) < lengths[:, None]] = ids[ranges(offsets[:-1], lengths)]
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
        np.add.at(counts, (np.arange(numbers.size).repeat(lengths), self.ids[ranges(starts, lengths)]), 1)
        return counts.reshape(*numbers.shape, *self.shape)

    def features(self) -> Features:
        lazy = Lazy(self, np.arange(len(self.offsets) - 1))
        return lazy if len(lazy) * self.shape[0] * self.dtype.itemsize > cache.IN_MEMORY // 4 else np.asarray(lazy)


def as_rows(
    texts: list[str], tokenizer: str | None, length: int | None, purpose: Purpose, notes: Notes
) -> tuple[np.ndarray, dict[str, Any], int | None]:
    """Token ids [N, length], their encoding, and the id that fills them up, unless the run is too old to know it."""
    width, is_masked = length or LENGTH, purpose.mends_data or bool(tokenizer)
    tokens = tokenized(texts, tokenizer, True, width if is_masked else None, purpose.encoding, notes)
    if cut := np.count_nonzero(np.greater(tokens.lengths, width)):
        if length:
            notes.info(f"data.length cuts {cut:,} texts short")
        else:
            notes.ask(
                f"{cut:,} of the texts have over {width} tokens. To keep them whole, if the model can take that, "
                f"say data.length={max(tokens.lengths)}; to cut them, data.length={width} or another length"
            )
    padding, encoding = tokens.padding, tokens.encoding
    is_real = tokenizer is None or any(len(own) and own[-1] == padding for own in tokens.ids)
    if purpose.encoding.get("padding") == NO_ID or (purpose.mends_data and is_real):
        padding, encoding = NO_ID, encoding | {"padding": NO_ID}
    return _filled(tokens.ids, width, padding), encoding, padding if is_masked else None


def as_counts(
    texts: list[str], tokenizer: str | None, trains: np.ndarray, purpose: Purpose, notes: Notes
) -> tuple[Features, dict[str, Any]]:
    """How often each text has each token, or without a tokenizer each word; and the encoding.

    The words are the commonest of the texts that `trains` marks.
    """
    notes.info(
        f"the model has no embedding, so it gets how often each text has each {'token' if tokenizer else 'word'}"
    )
    tokens = tokenized(texts, tokenizer) if tokenizer else _words(texts, trains, purpose.encoding)
    return _counts(tokens), tokens.encoding | {"form": "counts"}


def encode_texts(
    reader: Reader, texts: list[str], encoding: dict[str, Any], shape: tuple[int, ...]
) -> tuple[Features, np.ndarray | None]:
    """New texts as a run's samples of this `shape`. For rows of ids, also the place of each text's last token."""
    form, tokenizer, (length,) = encoding.get("form"), getattr(reader, "tokenizer", None), shape
    is_counted = form == "counts" or (form == "posts" and getattr(reader, "length", None) is None)
    is_classified = form == "posts" or bool(getattr(reader, "label", None))
    if "words" in encoding:
        opening = "<BOS>" if form in ("comments", "rows of words") else None
        tokens = _words(texts, np.zeros(len(texts), bool), encoding, opening)
    else:
        is_special = is_classified and not is_counted
        tokens = tokenized(texts, tokenizer, is_special, length if is_special else None, encoding, Notes())
    if is_counted:
        return _counts(tokens), None
    first = np.array(encoding.get("opening", []), np.int32)
    ids = tokens.ids if is_classified else [np.concatenate([first, own])[-length:] for own in tokens.ids]
    last = np.array([max(min(len(own), length) - 1, 0) for own in ids])
    return _filled(ids, length, encoding.get("padding", 0)), last


def _words(texts: list[str], trains: np.ndarray, known: dict[str, Any], opening: str | None = None) -> Tokens:
    gathered = Texts()
    for text in texts:
        gathered.add([opening, *words_of(text)] if opening else words_of(text))
    ids, offsets, words = gathered.numbered(VOCABULARY, trains, known.get("words"))
    return Tokens(np.split(ids, offsets[1:-1]), len(words), 0, {"words": words})


def _counts(tokens: Tokens) -> Features:
    return Bags(np.concatenate(tokens.ids), np.cumsum([0, *map(len, tokens.ids)]), (tokens.vocabulary,)).features()


def _filled(ids: list[np.ndarray], length: int, padding: int) -> np.ndarray:
    check_room(len(ids), length)
    x = np.full((len(ids), length), padding, np.int32)
    for row, own in zip(x, ids, strict=True):
        row[: len(own)] = own[:length]
    return x
