"""Names that were meant to be one: of classes, clients, groups or categories."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Sequence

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
ANSWERS = dict.fromkeys(("yes", "y", "true", "t", "1"), "yes") | dict.fromkeys(("no", "n", "false", "f", "0"), "no")


def _plain(name: str) -> str:
    """Equal for names that are drawn alike."""
    if not name.isascii():
        name = INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).translate(TWINS)
    return " ".join(name.split())


def _look(name: str, by_case: bool = True) -> str:
    """Equal for names that a reader might take for one."""
    name = _plain(name).rstrip(".") or name
    return name.casefold() if by_case else name


def _answer(name: str) -> str:
    """Equal for the usual ways to write yes, and for those to write no."""
    return ANSWERS.get(look := _look(name), look)


def spelled(name: str, other: str) -> str:
    """In quotes, with an escape for each unusual character that `other` lacks."""
    return "".join(c if c.isascii() or c in other else ascii(c)[1:-1] for c in repr(name))


def look_alikes(names: list[str], by_case: bool = True) -> tuple[list[list[str]], list[list[str]]]:
    """Among distinct names: the groups that clearly mean one thing, and those that may. Each has its plainest first."""
    if 2 * sum(len(name) == 1 for name in names) > max(len(names), 10):
        return [], []  # An alphabet, whose letters may well look alike.
    by_look = _grouped(names, lambda name: _look(name, by_case and len(names) <= FEW_NAMES))
    has_yes = "yes" in by_look
    if by_case and by_look.keys() - {""} <= ANSWERS.keys():
        by_look = _grouped(names, _answer)
    clear, doubtful = [], []
    for group in (group for group in by_look.values() if len(group) > 1):
        group.sort(key=lambda name: (not name.isascii(), len(name), name.swapcase()))
        forms = _grouped(group, _plain)
        if _are_one_word(list(forms), has_yes):
            clear.append(group)
        else:
            clear += [own for own in forms.values() if len(own) > 1]
            doubtful.append(group)
    return clear, doubtful


def _grouped(names: list[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _are_one_word(forms: list[str], is_answer: bool) -> bool:
    """Whether they differ only as red, Red and RED do. In short or doubled letters, as in Aa, the case may count."""
    for words in zip(*(re.split(r"[\s_-]", form) for form in forms), strict=False):
        word = words[0].lower()
        is_long = sum(map(str.isalpha, word)) >= 3 and word[::2] != word[1::2]
        is_cased = set(words) <= {word, word.upper(), word.capitalize()}
        if len(set(words)) > 1 and not (is_cased and (is_long or (is_answer and word == "no"))):
            return False
    return len({form.casefold() for form in forms}) == 1


def shown(groups: list[list[str]]) -> str:
    pairs = "; ".join(f"{spelled(one, other)} and {spelled(other, one)}" for one, other, *_ in groups[:3])
    return pairs + (f"; and {len(groups) - 3:,} more" if len(groups) > 3 else "")


def matched(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each name's place among the known ones: its own, or that of the only one that it looks like, or else -1."""
    places = {name: place for place, name in enumerate(known)}
    found = np.array([places.get(name, -1) for name in names], int)
    for key in (_plain, _look, _answer) if (found < 0).any() else ():
        if key is _answer and not {*map(_look, known)} - {""} <= ANSWERS.keys():
            break
        only = {look: places[group[0]] for look, group in _grouped(list(known), key).items() if len(group) == 1}
        for k in np.flatnonzero(found < 0).tolist():
            found[k] = only.get(key(names[k]), -1)
    return found


def check_held_out_labels(splits: dict[str, Samples], labels: np.ndarray, notes: Notes) -> None:
    """Warn of classes that training lacks, and refuse a split that has no others. `labels` names the classes."""
    trained = np.unique(splits["train"].y)
    for name, samples in splits.items():
        if not len(lacking := np.setdiff1d(own := np.unique(samples.y), trained)):
            continue
        listed = ", ".join(_with_near_match(label, labels[trained]) for label in labels[lacking[:5]].tolist())
        if len(lacking) == len(own):
            raise ConfigError(f"no label of the {name} split is in training, so no answer could be right: {listed}")
        notes.warn(f"the {name} split has labels that training lacks: {listed}")


def _with_near_match(label: object, trained: np.ndarray) -> str:
    if not isinstance(label, str):
        return str(label)
    by_look = {_look(name): name for name in trained.tolist()}
    if not (close := difflib.get_close_matches(_look(label), by_look, 1, 0.75)):
        return repr(label)
    return f"{spelled(label, by_look[close[0]])} (training has {spelled(by_look[close[0]], label)})"
