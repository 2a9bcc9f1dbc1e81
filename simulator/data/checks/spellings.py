"""Names that were meant to be one: of classes, clients, groups or categories."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from simulator.data.samples import Samples
from simulator.errors import ConfigError
from simulator.notes import Notes

INVISIBLE = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe0f\ufeff]")
# Dashes and quotes; and the Cyrillic and Greek letters that are drawn as Latin ones.
TWINS = str.maketrans(
    "\u2010\u2012\u2013\u2014\u2212\u2018\u2019\u201c\u201d"
    "\u0430\u0435\u043e\u0440\u0441\u0445\u0410\u0412\u0415\u041a\u041c\u041d\u041e\u0420\u0421\u0422\u0425"
    "\u03bf\u0391\u0392\u0395\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a7",
    "-----''\"\"aeopcxABEKMHOPCTXoABEHIKMNOPTX",
)
# Among more names than this, letter case is taken to be part of a generated id.
FEW_NAMES = 1000


def _look(name: str, fold_case: bool) -> str:
    """Equal for names that a reader would take for one."""
    if not name.isascii():
        name = INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).translate(TWINS)
    name = " ".join(name.split())
    name = name.rstrip(".") or name
    return name.casefold() if fold_case else name


def spelled(name: str, other: str) -> str:
    """In quotes, with an escape for each unusual character that `other` lacks."""
    return "".join(c if c.isascii() or c in other else ascii(c)[1:-1] for c in repr(name))


def check_spellings(names: Iterable[object], what: str, notes: Notes, fold_case: bool = True) -> None:
    """`names` are distinct, and `what` says in the plural what they are."""
    texts = [name for name in names if isinstance(name, str)]
    if 2 * sum(len(name) == 1 for name in texts) > max(len(texts), 10):
        return  # An alphabet, whose letters may well look alike.
    fold_case, first = fold_case and len(texts) <= FEW_NAMES, dict[str, str]()
    pairs = [(one, name) for name in texts if (one := first.setdefault(_look(name, fold_case), name)) != name]
    if pairs:
        shown = "; ".join(f"{spelled(one, other)} and {spelled(other, one)}" for one, other in pairs[:3])
        more = f"; and {len(pairs) - 3:,} more" if len(pairs) > 3 else ""
        notes.warn(f"these {what} look alike, but count as different: {shown}{more}. If they are one, spell them alike")


def check_held_out_labels(splits: dict[str, Samples], labels: np.ndarray, notes: Notes) -> None:
    """Warn of classes that training lacks, and refuse a split that has no others. `labels` names the classes."""
    trained = np.unique(splits["train"].y)
    for name, samples in splits.items():
        if not len(lacking := np.setdiff1d(own := np.unique(samples.y), trained)):
            continue
        shown = ", ".join(_with_near_match(label, labels[trained]) for label in labels[lacking[:5]].tolist())
        if len(lacking) == len(own):
            raise ConfigError(f"no label of the {name} split is in training, so no answer could be right: {shown}")
        notes.warn(f"the {name} split has labels that training lacks: {shown}")


def _with_near_match(label: object, trained: np.ndarray) -> str:
    if not isinstance(label, str):
        return str(label)
    by_look = {_look(name, True): name for name in trained.tolist()}
    if not (close := difflib.get_close_matches(_look(label, True), by_look, 1, 0.75)):
        return repr(label)
    return f"{spelled(label, by_look[close[0]])} (training has {spelled(by_look[close[0]], label)})"
