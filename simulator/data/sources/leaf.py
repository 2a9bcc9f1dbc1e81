"""The data sets of LEAF (Caldas et al., arXiv 1812.01097). The first sample tells which form a set has."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from simulator.choices import Fraction, Range, Reasons, option
from simulator.data.files.cache import joined
from simulator.data.files.pictures import Decoding, is_picture, opened
from simulator.data.reader import NEW_RUN, OwnData, Purpose
from simulator.data.samples import Samples, Source
from simulator.data.sources.leaf_files import MOST_AXES, User, users_under
from simulator.data.sources.text_rows import PADDING, Bags, Texts, padded, words_of
from simulator.data.sources.tokens import LONGEST, NO_TOKEN, Tokens, check_room, last_only, tokenized, windows
from simulator.errors import ConfigError, require
from simulator.notes import Notes

FEMNIST = (1, 28, 28)
# A post of Sent140 is an id, a date, a query, a user and the text; LEAF's script adds the file that it came from.
POST_FIELDS, POST_TEXT = (5, 6), 4
PICTURE_FOLDERS = ("raw/img_align_celeba", "img_align_celeba", "raw", ".")
REDDIT_LENGTH = 10


class _Users:
    """The users of all files in turn. It keeps whose each sample is, and their labels."""

    def __init__(self, path: str, purpose: Purpose) -> None:
        self.notes, self.purpose = Notes(), purpose
        self._rest = users_under(Path(path).expanduser(), self.notes)
        if (first := next(self._rest, None)) is None:
            raise ConfigError(f"data.path={path}: holds no samples")
        self.first = first
        self._owners: list[tuple[str, str]] = []
        self._counts: list[int] = []
        self._labels: list[np.ndarray] = []
        self._form = ""

    def __iter__(self) -> Iterator[User]:
        return itertools.chain([self.first], self._rest)

    def keep(self, user: User, count: int, form: str, labelled: bool = True) -> None:
        """`form` describes its x, which must be like the others'."""
        if labelled:
            y = np.array(user.y) if _are_texts(user.y) else _numbers(user, user.y, "y")
            form += " and y of text" if y.dtype.kind == "U" else f" and y of shape {y.shape[1:]}"
            self._labels.append(y)
        self._form = self._form or form
        if form != self._form:
            raise user.fault(f"has {form}, where others have {self._form}")
        self._owners.append((user.split, user.name))
        self._counts.append(count)

    @property
    def y(self) -> np.ndarray:
        return np.concatenate(self._labels)

    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """The split and the client of each sample."""
        splits, clients = (np.repeat(names, self._counts) for names in zip(*self._owners, strict=True))
        return splits, clients

    def source(self, samples: Samples, rows: np.ndarray | slice = slice(None), **facts: Any) -> Source:
        """`rows` says which of the kept samples each of `samples` comes from."""
        splits, clients = (each[rows] for each in self.owners())
        samples = replace(samples, client=clients)
        by_split = {str(name): samples[splits == name] for name in np.unique(splits)}
        return Source(by_split, notes=tuple(self.notes), **facts)


@option("data=leaf")
class LeafData(OwnData):
    path: str
    shape: tuple[int, ...] | Literal["auto"]
    size: int | tuple[int, ...]
    length: Annotated[int, Range(1, LONGEST)] | None
    vocabulary: Annotated[int, Range(3)]
    positive: str | None
    test_fraction: Fraction

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.shape == "auto" or min(self.shape, default=0) >= 1, "data.shape", self.shape, "auto or sizes from 1"
        )

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        users = _Users(self.path, purpose)
        x, y = users.first.x[0], users.first.y[0]
        if isinstance(y, dict):
            read = self._comments if isinstance(x, str) else self._cut_comments
        elif isinstance(x, str):
            read = self._pictures if is_picture(Path(x)) and not _is_character(y) else self._windows
        else:
            read = self._posts if _is_post(x) else self._arrays
        return replace(read(users), test_fraction=self.test_fraction, positive=self.positive)

    def _arrays(self, users: _Users) -> Source:
        """FEMNIST, and the synthetic sets."""

        def features() -> Iterator[np.ndarray]:
            for user in users:
                x = _numbers(user, user.x, "x").astype(np.float32)
                x = x[:, None] if x.ndim == 1 else x
                users.keep(user, len(x), f"x of shape {x.shape[1:]}")
                yield self._shaped(x)

        return users.source(Samples(joined(features()), users.y))

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        if self.shape == "auto":
            return x.reshape(-1, *FEMNIST) if x.shape[1:] == (np.prod(FEMNIST),) else x
        require(np.prod(self.shape) == x[0].size, "data.shape", list(self.shape), f"a shape of {x[0].size} numbers")
        return x.reshape(-1, *self.shape)

    def _windows(self, users: _Users) -> Source:
        """Shakespeare: characters, and the one after them."""
        texts, following = [], []
        for user in users:
            for number, (text, label) in enumerate(zip(user.x, user.y, strict=True)):
                if not (isinstance(text, str) and 0 < len(text) == len(user.x[0]) and _is_character(label)):
                    raise user.fault(
                        f"sample {number}: where x is text, all must have one length, and y must be the next character"
                    )
            users.keep(user, len(user.x), f"x of {len(user.x[0])} characters", labelled=False)
            texts.append("".join(user.x))
            following.append("".join(user.y))
        tokens = tokenized(["".join(texts), "".join(following)], None, known=users.purpose.encoding)
        samples = last_only(tokens.ids[0].reshape(len(tokens.ids[1]), -1), tokens.ids[1])
        return users.source(samples, task="next_token", outputs=tokens.vocabulary, encoding=tokens.encoding)

    def _pictures(self, users: _Users) -> Source:
        """CelebA: the names of files, which lie beside the folders train and test."""
        names: list[str] = []
        for user in users:
            for number, name in enumerate(user.x):
                if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                    raise user.fault(f"x of sample {number} must be a picture's name within the data's folder")
            users.keep(user, len(user.x), "pictures")
            names += user.x
        beside = users.first.file.absolute().parent
        folders = [base / folder for base in (beside.parent, beside) for folder in PICTURE_FOLDERS]
        if (folder := next((each for each in folders if os.path.isfile(each / names[0])), None)) is None:
            raise users.first.fault(f"names the picture {names[0]}, which is not in {folders[0]}. Unpack them there")

        def picture(number: int) -> Any:
            return opened(folder / names[number])

        decoding, _ = Decoding.choose(self.size, 3, len(names), picture)
        return users.source(
            Samples(joined(decoding.chunks(len(names), picture)), users.y), encoding={"form": "pictures"}
        )

    def _posts(self, users: _Users) -> Source:
        """Sent140: a text among other fields, and its class."""
        texts = Texts()
        for user in users:
            for number, post in enumerate(user.x):
                if not _is_post(post):
                    raise user.fault(f"x of sample {number} must be a post: an id, a date, a query, a user and a text")
                texts.add(words_of(post[POST_TEXT]))
            users.keep(user, len(user.x), "posts")
        ids, offsets, words = self._numbered(texts, users)
        if self.length is None:
            users.notes.info("each post is a bag of words. For the ids of its words in order, set data.length")
            x = Bags(ids, offsets, (len(words),)).features()
        else:
            check_room(len(offsets) - 1, self.length)
            x = padded(ids, offsets, self.length)
            if cut := np.count_nonzero(np.diff(offsets) > self.length):
                users.notes.info(f"data.length cuts {cut:,} posts short")
        padding = 0 if self.length and users.purpose.mends_data else None
        return users.source(Samples(x, users.y), encoding={"form": "posts", "words": words}, padding=padding)

    def _comments(self, users: _Users) -> Source:
        """Reddit as its scripts write it: whole comments, with facts about them under y."""
        texts = Texts()
        for user in users:
            if not _are_texts(user.x):
                raise user.fault("each x must be a comment's text, as the first user's is")
            for comment in user.x:
                texts.add(["<BOS>", *words_of(comment), "<EOS>"])
            users.keep(user, len(user.x), "comments", labelled=False)
        ids, offsets, words = self._numbered(texts, users)
        tokens = Tokens(np.split(ids, offsets[1:-1]), len(words), 0, {"form": "comments", "words": words})
        samples, rows = windows(tokens, self.length or REDDIT_LENGTH)
        return users.source(samples, rows, task="next_token", outputs=len(words), encoding=tokens.encoding)

    def _cut_comments(self, users: _Users) -> Source:
        """Reddit as LEAF hands it out: each comment is rows of words, and y has the word after each."""
        texts, length = Texts(), 0
        for user in users:
            rows = [row for number in range(len(user.x)) for row in _rows_of_comment(user, number)]
            for given, targets in rows:
                length = length or len(given)
                if not len(given) == len(targets) == length:
                    raise user.fault(
                        f"has a row of {len(given)} words and {len(targets)} targets; others have {length}"
                    )
                texts.add(given + targets)
            users.keep(user, len(rows), "rows of words", labelled=False)
        if not length:
            raise ConfigError(f"data.path={self.path}: holds no samples")
        ids, _, words = self._numbered(texts, users)
        x, target = ids.reshape(-1, 2, length).swapaxes(0, 1)
        kept = np.flatnonzero(target.any(1))
        samples = Samples(x[kept], np.zeros(len(kept), np.int64), target=np.where(target, target, NO_TOKEN)[kept])
        encoding = {"form": "rows of words", "words": words}
        return users.source(samples, kept, task="next_token", outputs=len(words), encoding=encoding)

    def _numbered(self, texts: Texts, users: _Users) -> tuple[np.ndarray, np.ndarray, list[str]]:
        known = users.purpose.encoding.get("words")
        ids, offsets, words = texts.numbered(self.vocabulary, users.owners()[0] == "train", known)
        unknown = np.count_nonzero(ids == 1) / (np.count_nonzero(ids) or 1)
        users.notes.info(f"the vocabulary has {len(words):,} words, and {unknown:.1%} of the text is outside it")
        return ids, offsets, words

    def without_effect(self, run: Any) -> Reasons:
        form = run.data.encoding.get("form")
        return super().without_effect(run) | {
            "data.shape": run.data.encoding and "the samples are not numbers",
            "data.size": form != "pictures" and "the samples name no pictures",
            "data.length": form not in ("posts", "comments") and "the samples are not whole posts or comments",
            "data.vocabulary": form not in ("posts", "comments", "rows of words") and "the samples are not words",
        }


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _is_character(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1


def _is_post(value: Any) -> bool:
    return _are_texts(value) and len(value) in POST_FIELDS


def _rows_of_comment(user: User, number: int) -> Iterator[tuple[list[str], list[str]]]:
    """Each row's words and targets. A target that `count_tokens` doesn't count becomes padding."""
    x, y = user.x[number], user.y[number]
    try:
        masks = y.get("count_tokens") or [[1] * len(row) for row in x]
        for given, targets, mask in zip(x, y["target_tokens"], masks, strict=True):
            if not (given and _are_texts(given) and _are_texts(targets)):
                raise ValueError
            yield given, [word if counts else PADDING for word, counts in zip(targets, mask, strict=True)]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise user.fault(
            f"sample {number}: where y is an object, x must be a comment's text, or rows of words with rows of the "
            "same sizes under 'target_tokens' and 'count_tokens'"
        ) from None


def _numbers(user: User, values: list[Any], key: str) -> np.ndarray:
    def converted(value: Any) -> np.ndarray | None:
        try:
            array = np.array(value)
        except ValueError:
            return None
        sound = array.dtype.kind in "fiub" and array.size and (np.abs(array) <= np.finfo(np.float32).max).all()
        return array if sound else None

    if (array := converted(values)) is None or array.ndim > 1 + MOST_AXES:
        shapes = [None if (own := converted(value)) is None else own.shape for value in values]
        number = next((k for k, shape in enumerate(shapes) if shape is None or shape != shapes[0]), 0)
        raise user.fault(
            f"{key} of sample {number} must be finite numbers of one shape, with at most {MOST_AXES} axes: "
            + json.dumps(values[number])[:60]
        )
    return array
