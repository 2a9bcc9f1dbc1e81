"""Texts as the features of a classifier: rows of token ids, or counts of words."""

from typing import Any

import numpy as np

from simulator.data.lazy import Features
from simulator.data.purpose import Purpose
from simulator.data.sources.reader import Reader
from simulator.data.sources.tokens import Tokens, check_room, tokenized
from simulator.data.sources.words import Bags, Texts, words_of
from simulator.notes import Notes

LENGTH, VOCABULARY = 80, 10_000
NO_ID = -1
"""It fills up texts where every id may be a text's last."""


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
