"""What a report is asked for. The names are those of the command's flags, and of a study's `report:` section."""

import contextlib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from simulator.errors import ConfigError, nearest, require
from simulator.notes import some
from simulator.reports.names import METHOD, name_of, shown
from simulator.reports.reading import SEEDS, Run, number
from simulator.runs.early_stop import ALLOWED
from simulator.tasks.task import lower_is_better

COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
STATUS = "status"
_START = r"([\w./]+) *(!=|<=|>=|=|<|>)"
KEY_LISTS, TEXT_LISTS = ("metric", "lower", "over", "rows", "columns"), ("where", "order")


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


@dataclass(frozen=True)
class ReportOptions:
    """A list may be given as one text. A row or a column is named by its heading, or by conditions as in `where`."""

    metric: tuple[str, ...] = ()
    """By default the headline scores, of which the paper's table shows the first."""
    target: float | None = None
    lower: tuple[str, ...] = ()
    """The user's metrics for which lower is better."""
    where: tuple[str, ...] = ()
    """Conditions that a run must meet, such as `partition=iid,dirichlet` or `local.lr<1`."""

    last: int | None = None
    """Score a run by the mean of this many last evaluations, in place of its saved model's scores."""
    best: str | None = None
    """Score a run at its best round by this validation score."""
    select: str | None = None
    """The validation score by which each method's setting is chosen, for each column."""
    over: tuple[str, ...] = ()
    """The keys to choose. By default all but the method, what it is up against, and those of the rows and columns."""

    rows: tuple[str, ...] = ()
    """Keys; by default `method`. A section stands for those of its keys that differ."""
    columns: tuple[str, ...] = ()
    """The same; by default the data, the split, the attack and the stragglers, where they differ."""
    order: tuple[str, ...] = ()
    """Rows and columns that come first, in this order."""
    headings: dict[str, str] = field(default_factory=dict)
    """The user's words for a row, a column, a key or a metric."""
    baseline: str | None = None
    """The method that the others are compared with, seed by seed."""
    average: bool | None = None
    """Whether the table ends in the mean of its columns. By default it does if they are held-out domains."""
    percent: bool | None = None
    """By default for accuracy and its like."""
    decimals: int | None = None
    """By default 1 for per cent, and otherwise 3."""
    width: float = 229.0
    """Of the paper's column, in points. This is that of a two-column LaTeX article."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ReportOptions":
        """As YAML or a command line gives them, where null stands for the default."""
        require(isinstance(values, Mapping), "report", values, "a section of options, such as `decimals: 2`")
        names = [each.name for each in fields(cls)]
        for name in values:
            if name not in names:
                raise ConfigError(f"{name}: is no option of a report. {nearest(str(name), names)}")
        return cls(**{name: value for name, value in values.items() if value is not None})

    @property
    def shapes_the_table(self) -> bool:
        """Whether anything is asked for that only the paper's tables show."""
        asked = self.rows or self.columns or self.order or self.headings or self.baseline or self.average
        return bool(asked) or self.percent is not None or self.decimals is not None

    def sign(self, metric: str) -> int:
        """1 if the metric should rise, and -1 if it should fall."""
        return -1 if lower_is_better(metric) or metric.endswith(self.lower) else 1

    def __post_init__(self) -> None:
        for name in (*KEY_LISTS, *TEXT_LISTS):
            object.__setattr__(self, name, _texts(name, getattr(self, name)))
        is_mapping = isinstance(self.headings, Mapping) and all(
            map(_is_text, [*self.headings, *self.headings.values()])
        )
        require(is_mapping, "--headings", self.headings, "pairs of a name and its heading")
        object.__setattr__(self, "headings", {shown(name): shown(text) for name, text in self.headings.items()})
        self._check_values()
        if self.over and not self.select:
            raise ConfigError("--select and --over go together, as in --select val/accuracy --over local.lr")
        if self.last and self.best:
            raise ConfigError("--last and --best are two ways to score a run. Give one of them")
        for key in self.over:
            require(key not in SEEDS, "--over", key, "a setting; seeds are averaged, and never chosen")
            require(key not in (*self.rows, *self.columns), "--over", key, "no key of --rows or --columns")
        for key in self.columns:
            require(key not in self.rows, "--columns", key, "no key of --rows")
        for text in self.where:
            require(conditions_in(text), "--where", text, "such as partition=iid,dirichlet or seed!=0 or 'local.lr<1'")
            if scored := next((each.key for each in conditions_in(text) if "/" in each.key), None):
                raise ConfigError(f"--where {text}: {scored} is a score, and runs are filtered only by their settings")

    def _check_values(self) -> None:
        for name in ("select", "best"):
            metric = getattr(self, name)
            is_allowed = metric is None or (isinstance(metric, str) and metric.startswith(ALLOWED))
            require(is_allowed, f"--{name}", metric, "one such as val/accuracy, and never a score on test data")
        if self.target is not None and not (type(self.target) in (int, float) and math.isfinite(self.target)):
            raise ConfigError(f"--target {self.target}: must be a finite number")
        last, decimals, width = self.last, self.decimals, self.width
        require(last is None or (type(last) is int and last >= 1), "--last", last, "a whole number, at least 1")
        is_whole = decimals is None or (type(decimals) is int and 0 <= decimals <= 10)
        require(is_whole, "--decimals", decimals, "a whole number from 0 to 10")
        require(type(width) in (int, float) and 100 <= width <= 2000, "--width", width, "from 100 to 2000 points")
        require(self.percent is None or isinstance(self.percent, bool), "--percent", self.percent, "true or false")
        is_name = self.baseline is None or (isinstance(self.baseline, str) and self.baseline)
        require(is_name, "--baseline", self.baseline, "the name of a method")


def _is_text(value: Any) -> bool:
    """YAML reads some names as numbers."""
    return type(value) in (str, int, float) and value != ""


def _texts(name: str, given: Any) -> tuple[str, ...]:
    if name == "where" and isinstance(given, Mapping):
        lists = {key: each if isinstance(each, list | tuple) else [each] for key, each in given.items()}
        given = [f"{key}={','.join(map(shown, values))}" for key, values in lists.items()]
    items = given if isinstance(given, list | tuple) else [given]
    require(all(map(_is_text, items)), f"--{name}", given, "a name, or a list of names")
    texts = map(shown, items)
    return tuple(
        dict.fromkeys([each.strip() for text in texts for each in text.split(",")] if name in KEY_LISTS else texts)
    )
