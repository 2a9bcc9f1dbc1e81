"""The paper's tables: each cell's mean over seeds, and its difference from a baseline's."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from simulator.errors import ConfigError
from simulator.notes import Notes, counted, some
from simulator.reports.comparison import endings, endings_of, moments
from simulator.reports.grouping import RunGroup
from simulator.reports.layout import Grid, nearest_heading
from simulator.reports.names import HELD_OUT, is_fraction, title_of
from simulator.reports.options import ReportOptions
from simulator.reports.tables import DAGGER, Cell, PaperTable

CONFIDENCE = 0.95
Place = tuple[int, int]


@dataclass(frozen=True)
class Scale:
    """How a metric is written."""

    metric: str
    title: str
    factor: float
    decimals: int

    @classmethod
    def of(cls, metric: str, groups: Sequence[RunGroup], options: ReportOptions) -> "Scale":
        """A user's own `accuracy` may be in per cent already."""
        fits = is_fraction(metric) and all(0 <= value <= 1 for group in groups for value in group.values(metric))
        percent = fits if options.percent is None else options.percent
        title = options.headings.get(metric) or title_of(metric) + (" (%)" if percent else "")
        decimals = (1 if percent else 3) if options.decimals is None else options.decimals
        return cls(metric, title, 100 if percent else 1, decimals)

    def values(self, group: RunGroup) -> dict[tuple[object, ...], float]:
        """By the runs' seeds."""
        return {run.seeds: self.factor * run.scores[self.metric] for run in group.finished if self.metric in run.scores}

    def written(self, value: float, sign: str = "") -> str:
        return format(
            round(value, self.decimals) + 0.0, f"{sign}.{self.decimals}f" if abs(value) < 1e6 else f"{sign}.2e"
        )


class Entry(NamedTuple):
    cell: Cell
    numbers: Sequence[object]
    """For the CSV file."""


def means_table(layout: Grid, scales: Sequence[Scale], chosen: Sequence[str], options: ReportOptions) -> PaperTable:
    """`chosen` are the keys that were tuned."""
    most = max(len(group.runs) for group in layout.cells.values())

    def entries(scale: Scale, rivals: dict[Place, RunGroup]) -> dict[Place, Entry]:
        found, sign = {place: list(scale.values(group).values()) for place, group in rivals.items()}, options.sign
        means = {place: round(statistics.fmean(own), scale.decimals) for place, own in found.items() if own}
        # The seeds that survive a setting would flatter it.
        whole = [mean for place, mean in means.items() if len(found[place]) == len(rivals[place].runs)]
        best = max(whole, key=lambda mean: sign(scale.metric) * mean) if whole and len(rivals) > 1 else None
        result = {}
        for place, group in rivals.items():
            values = found[place]
            text = " ± ".join(scale.written(each) for each in moments(values) if each is not None)
            is_best = len(values) == len(group.runs) and means[place] == best
            losses = _losses(group, len(values))
            cell = Cell(text, is_best, len(values) < most and not losses, losses) if values else Cell(_absence(group))
            result[place] = Entry(cell, [*moments(values), len(values), *([group.label(chosen)] if chosen else [])])
        return result

    seeds = counted(most, "seed")
    if any(group.finished and endings(group) for group in layout.cells.values()):
        seeds = f"the finished runs of {seeds}"
    caption = f"Mean ± standard deviation over {seeds}" if most > 1 else "One seed"
    caption += f"{_when(options)}." + (f" Tuned on {_in_a_sentence(options.select)}." if chosen else "")
    fields = ["mean", "std", "count", *(["setting"] if chosen else [])]
    has_average = HELD_OUT in layout.axes.columns if options.average is None else options.average
    averages = [_averages(layout, scale, len(fields), options) for scale in scales] if has_average else []
    footnote = f"Fewer than {most} finished runs."
    return _table(layout, scales, entries, fields, caption, "the best", footnote, averages=averages)


def _averages(layout: Grid, scale: Scale, fields: int, options: ReportOptions) -> dict[int, Entry]:
    """By row: the mean of its columns, for each seed that all of them have."""
    found = {}
    for row in range(len(layout.rows)):
        groups = [layout.cells.get((row, column)) for column in range(len(layout.columns))]
        cells = [scale.values(group) if group else {} for group in groups]
        if seeds := [each for each in cells[0] if all(each in own for own in cells)]:
            found[row] = [statistics.fmean(own[each] for own in cells) for each in seeds]
    means = {
        row: round(options.sign(scale.metric) * statistics.fmean(own), scale.decimals) for row, own in found.items()
    }
    most, entries = max(map(len, found.values()), default=0), {}
    for row, values in found.items():
        text = " ± ".join(scale.written(each) for each in moments(values) if each is not None)
        is_best = len(found) > 1 and not layout.axes.is_transposed and means[row] == max(means.values())
        entries[row] = Entry(Cell(text, is_best, len(values) < most), [*moments(values), len(values), ""][:fields])
    return entries


def paired_table(layout: Grid, scales: Sequence[Scale], options: ReportOptions, notes: Notes) -> PaperTable:
    """Runs with the same seeds had the same split, cohorts and batches, so their differences vary less than they do."""
    name, axis = str(options.baseline), int(layout.axes.is_transposed)
    called = {place for place, line in enumerate(layout.compared) if line.answers_to(name)}
    if not called:
        raise ConfigError(f"--baseline {name}: names no method. {nearest_heading(name, layout.compared)}")
    most = max(len(group.runs) for group in layout.cells.values())

    def entries(scale: Scale, rivals: dict[Place, RunGroup]) -> dict[Place, Entry]:
        bases = [place for place in rivals if place[axis] in called]
        if len(bases) > 1:
            headings = some([repr(layout.compared[place[axis]].heading) for place in bases])
            raise ConfigError(f"--baseline {name}: could be {headings}. Name one, or choose it with --select")
        if not bases:
            notes.warn(f"--baseline {name}: has no run for some columns, whose differences are left empty")
            return {}
        base, result = scale.values(rivals[bases[0]]), {}
        for place in rivals.keys() - bases:
            own = scale.values(rivals[place])
            if own and base and own.keys().isdisjoint(base):
                notes.warn(f"--baseline {name}: shares no seed with {layout.compared[place[axis]].heading}")
            differences = [value - base[seeds] for seeds, value in own.items() if seeds in base]
            result[place] = entry = _difference(differences, scale, most) if differences else Entry(Cell("-"), ())
            if differences and (losses := _losses(rivals[place], len(differences))):
                cell = Cell(entry.cell.text, interval=f"{entry.cell.interval} {losses}".lstrip())
                result[place] = entry._replace(cell=cell)
        return result

    baseline = layout.compared[min(called)].heading if len(called) == 1 else name
    caption = f"Mean difference from {baseline} over paired seeds, with its {CONFIDENCE:.0%} t-interval."
    scales = [Scale(s.metric, f"{s.title}, minus {baseline}'s", s.factor, s.decimals) for s in scales]
    fields, footnote = ["difference", "low", "high", "pairs"], f"Fewer than {most} pairs of runs."
    # The baseline's own line would be empty, unless it is all there is.
    left_out = called if len(called) < len(layout.compared) else set()
    return _table(layout, scales, entries, fields, caption, "the interval excludes 0", footnote, left_out)


def _difference(differences: list[float], scale: Scale, most: int) -> Entry:
    from scipy.special import stdtrit

    mean, pairs = statistics.fmean(differences), len(differences)
    if pairs < 2:
        return Entry(Cell(scale.written(mean, "+"), is_marked=pairs < most), [mean, None, None, pairs])
    half = float(stdtrit(pairs - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(differences) / math.sqrt(pairs)
    low, high = mean - half, mean + half
    interval = f"[{scale.written(low)}, {scale.written(high)}]"
    return Entry(Cell(scale.written(mean, "+"), low > 0 or high < 0, pairs < most, interval), [mean, low, high, pairs])


def _table(
    layout: Grid,
    scales: Sequence[Scale],
    entries: Callable[[Scale, dict[Place, RunGroup]], dict[Place, Entry]],
    fields: Sequence[str],
    caption: str,
    bold: str,
    footnote: str,
    left_out: set[int] | None = None,
    averages: Sequence[dict[int, Entry]] = (),
) -> PaperTable:
    """`entries` fills the cells of one contest. `left_out` are places among the compared lines.

    Each scale may have `averages`, by row.
    """
    rows, columns = (
        {
            place: line
            for place, line in enumerate(lines)
            if lines is not layout.compared or place not in (left_out or ())
        }
        for lines in (layout.rows, layout.columns)
    )
    found = [{p: e for rivals in layout.contests() for p, e in entries(scale, rivals).items()} for scale in scales]
    texts = {column: line.texts for column, line in columns.items()} | ({-1: ("Average",)} if averages else {})
    for own_entries, average in zip(found, averages, strict=False):
        own_entries.update({(row, -1): entry for row, entry in average.items()})
    body = [[own.get((row, column), Entry(Cell("-"), ())) for own in found for column in texts] for row in rows]
    headings = [(scale.title, *own) for scale in scales for own in texts.values()]
    records: list[list[object]] = [[layout.corner, *(f"{', '.join(h)}: {field}" for h in headings for field in fields)]]
    for line, own in zip(rows.values(), body, strict=True):
        records.append([line.heading, *(n for entry in own for n in entry.numbers or [None] * len(fields))])
    cells = [[entry.cell for entry in own] for own in body]
    caption += f" Bold: {bold}." if any(cell.is_bold for own in cells for cell in own) else ""
    footnote = f"{DAGGER} {footnote}" if any(cell.is_marked for own in cells for cell in own) else ""
    return PaperTable(
        layout.corner, [line.heading for line in rows.values()], headings, cells, caption, footnote, records
    )


def _losses(group: RunGroup, count: int) -> str:
    """What a cell must say beside its number, if some of its runs did not finish."""
    return f"({count} of {len(group.runs)}; {endings(group)})" if endings(group) else ""


def _absence(group: RunGroup) -> str:
    """Why a cell has no number."""
    return "-" if group.finished else endings_of(group).most_common(1)[0][0]


def _when(options: ReportOptions) -> str:
    if options.best:
        return f", at the round with the best {_in_a_sentence(options.best)}"
    if (options.last or 1) > 1:
        return f", each averaged over its last {options.last} evaluations"
    return ", at the last round" if options.last else ", for the final model"


def _in_a_sentence(metric: str | None) -> str:
    title = title_of(str(metric))
    return title[0].lower() + title[1:]
