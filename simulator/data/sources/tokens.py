"""Text as token ids, by characters or by a Hugging Face tokenizer, and cut into windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simulator.data.samples import Samples
from simulator.errors import ConfigError, needs_extra, refusing
from simulator.notes import Notes, some

NO_TOKEN = -100
"""A target that is not predicted."""
LONGEST, MOST_TOKENS = 2**20, 2**31


class Tokens(NamedTuple):
    ids: list[np.ndarray]
    """For each text."""
    vocabulary: int
    padding: int
    encoding: dict[str, Any]
    lengths: Sequence[int] = ()
    """Of the texts, before any was cut."""


def load_tokenizer(name: str) -> Any:
    with needs_extra("huggingface", f"data.tokenizer={name}"):
        from transformers import AutoTokenizer
    with refusing(f"data.tokenizer={name}: can't be loaded"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def tokenized(
    texts: Sequence[str],
    tokenizer: str | None,
    special: bool = False,
    longest: int | None = None,
    known: dict[str, Any] | None = None,
    notes: Notes | None = None,
    ends: bool = False,
) -> Tokens:
    """Without a tokenizer, the ids number the characters that occur, in sorted order, or those of a `known` encoding.

    With `notes`, characters that it lacks are left out. With `longest`, the ids are for a classifier: a text that is
    cut keeps its closing token, and if the tokenizer has no token for padding, its end-of-text token serves.
    With `ends`, they are for a language model, which must learn where a text stops: each ends in a closing token.
    """
    if tokenizer is None:
        return _characters(texts, (known or {}).get("characters"), notes)
    loaded = load_tokenizer(tokenizer)
    found = loaded(list(texts), add_special_tokens=special or ends, verbose=False)["input_ids"]
    padding, lengths = loaded.pad_token_id, list(map(len, found))
    too_long = [row for row, own in enumerate(found) if longest and len(own) > longest]
    if too_long:
        shorter = loaded([texts[row] for row in too_long], truncation=True, max_length=longest)["input_ids"]
        for row, own in zip(too_long, shorter, strict=True):
            found[row] = own[:longest]
    padding = (loaded.eos_token_id if longest and padding is None else padding) or 0
    encoding: dict[str, Any] = {"tokens": len(loaded), "padding": padding}
    if ends:
        marked = loaded("a", return_special_tokens_mask=True)
        is_added = marked["special_tokens_mask"]
        if not is_added[-1] and (end := loaded.eos_token_id) is not None:
            found = [own if own[-1:] == [end] else [*own, end] for own in found]
        if opening := marked["input_ids"][: [*is_added, 0].index(0)]:
            encoding["opening"] = opening  # A prompt needs these too.
    return Tokens([np.array(own, np.int32) for own in found], len(loaded), padding, encoding, lengths)


def _characters(texts: Sequence[str], known: list[str] | None, notes: Notes | None) -> Tokens:
    if known and (lacking := set().union(*texts) - set(known)):
        fault = f"the trained model doesn't know the characters {some(list(map(repr, sorted(lacking))))}"
        if notes is None:
            raise ConfigError(fault)
        notes.warn(f"{fault}, so they are left out")
        removal = dict.fromkeys(map(ord, lacking))
        texts = [text.translate(removal) for text in texts]
    points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    present = np.zeros(0x110000, bool)
    present[list(map(ord, known)) if known else points] = True
    ids, lengths = (np.cumsum(present, dtype=np.int32) - 1)[points], list(map(len, texts))
    characters = list(map(chr, np.flatnonzero(present)))
    return Tokens(np.split(ids, np.cumsum(lengths)[:-1]), len(characters), 0, {"characters": characters}, lengths)


def check_room(samples: int, length: int) -> None:
    if samples * length > MOST_TOKENS:
        raise ConfigError(
            f"data.length={length}: pads {samples:,} samples to {samples * length:,} tokens, "
            f"and the limit is {MOST_TOKENS:,}"
        )


def windows(tokens: Tokens, length: int) -> tuple[Samples, np.ndarray]:
    """Every token but a text's first is a target once. Also gives the text of each window; a text's last is padded."""
    counts = np.array([-(-(len(own) - 1) // length) for own in tokens.ids]).clip(min=0)
    check_room(int(counts.sum()), length)
    x, target = (np.full((counts.sum(), length), filler, np.int32) for filler in (tokens.padding, NO_TOKEN))
    for own, start in zip(tokens.ids, (np.cumsum(counts) - counts) * length, strict=True):
        x.reshape(-1)[start:][: len(own[1:])], target.reshape(-1)[start:][: len(own[1:])] = own[:-1], own[1:]
    return Samples(x, np.zeros(len(x), np.int64), target=target), np.arange(len(counts)).repeat(counts)


def last_only(ids: np.ndarray, following: np.ndarray) -> Samples:
    """Windows [N, length] of which only the token after the last [N] is predicted."""
    target = np.full_like(ids, NO_TOKEN)
    target[:, -1] = following
    return Samples(ids, np.zeros(len(ids), np.int64), target=target)
