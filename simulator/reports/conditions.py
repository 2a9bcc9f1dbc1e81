"""Conditions on a run's settings, such as `partition=dirichlet partition.alpha<1`."""

import contextlib
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simulator.errors import ConfigError, nearest
from simulator.notes import some
from simulator.reports.names import METHOD, name_of, shown
from simulator.reports.reading import Run, number

COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
STATUS = "status"
_START = r"([\w./]+) *(!=|<=|>=|=|<|>)"


@dataclass(frozen=True)
class Condition:
    key: str
    relation: str
    text: str
    """A value, or several with commas between them."""

    def __str__(self) -> str:
        return f"{self.key}{self.relation}{self.text}"

    def holds(self, run: Run) -> bool:
        """A setting that the run lacks counts as null."""
        value = run.summary.get(STATUS) if self.key == STATUS else run.settings.get(self.key)
        if self.relation in COMPARISONS:
            return (own := number(value)) is not None and COMPARISONS[self.relation](own, float(self.text))
        spellings: list[Any] = [name_of(run.settings, self.key)]
        if self.key != METHOD:
            spellings += [shown(value), *([] if number(value) is None else [value])]
        elif not run.settings.get("label"):
            spellings += [name_of(run.settings, METHOD, in_words=True)]
        typed = [self.text, *(part.strip() for part in self.text.split(","))]
        is_equal = any((each and each in spellings) or _as_number(each) in spellings for each in typed)
        return is_equal == (self.relation == "=")


def conditions_in(text: str) -> list[Condition]:
    """Empty if the text is something else. A value may hold spaces."""
    conditions = []
    for part in re.split(r"\s+(?=[\w./]+(?:!=|[=<>]))", text.strip()):
        found = re.fullmatch(rf"{_START} *([^=].*)", part, re.DOTALL)
        if not found or (found[2] in COMPARISONS and _as_number(found[3]) is None):
            return []
        conditions.append(Condition(*found.groups()))
    return conditions


def filtered(runs: Sequence[Run], filters: Sequence[str]) -> list[Run]:
    """The runs that meet all the conditions; and those whose config is lost, so that they are warned of."""
    known, kept = {METHOD, STATUS, *(key for run in runs for key in run.settings)}, list(runs)
    for condition in (each for text in filters for each in conditions_in(text)):
        key = condition.key
        if key not in known:
            raise ConfigError(f"--where {condition}: no run has this setting. {nearest(key, known, ())}".strip())
        left, kept = kept, [run for run in kept if condition.holds(run) or not run.settings]
        if not any(run.settings for run in kept):
            found = {str(run.summary.get(STATUS)) if key == STATUS else name_of(run.settings, key) for run in left}
            values = sorted(value or "null" for value in found)
            raise ConfigError(f"--where {condition}: leaves no run. Those before it have {key}={some(values)}")
    return kept


def _as_number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return number(float(text))
    return None
