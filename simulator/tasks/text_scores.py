"""Scores of a generated answer against the reference, from 0 to 1."""

import re
from collections.abc import Callable

# Scripts without spaces count by character.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])[^\W_])+")


def exact_match(answer: str, reference: str) -> float:
    """Apart from letter case and the amount of white space."""
    return float(answer.casefold().split() == reference.casefold().split())


def rouge_l(answer: str, reference: str) -> float:
    """Lin, "ROUGE" (2004): the F-measure of the longest common subsequence of words, without stemming."""
    ours, theirs = WORD.findall(answer.lower()), WORD.findall(reference.lower())
    if not theirs:
        return exact_match(answer, reference)
    common = [0] * (len(theirs) + 1)
    for word in ours:
        before, common = common, [0]
        for place, other in enumerate(theirs):
            common.append(before[place] + 1 if word == other else max(before[place + 1], common[place]))
    return 2 * common[-1] / (len(ours) + len(theirs))


TEXT_SCORES: dict[str, Callable[[str, str], float]] = {"rouge_l": rouge_l, "exact_match": exact_match}
