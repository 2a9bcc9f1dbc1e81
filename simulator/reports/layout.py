"""Which settings make a table's rows and columns, and the groups of runs placed in them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from simulator.errors import ConfigError, nearest
from simulator.notes import Notes
from simulator.reports.grouping import NAMING, RunGroup, differing, distinguishing, in_order, within
from simulator.reports.names import METHOD, heading_of, title_of
from simulator.reports.options import ReportOptions, conditions_in
from simulator.reports.reading import SEEDS
from simulator.reports.versions import DATA

SCENARIO = ("data", DATA, "partition", "stream", "attack", "system.stragglers", "system.client_dropout")
# These are the method's choice, although they stand under `data`.
PREPROCESSING = ("data.normalize", "data.augment", "data.crop_padding", "data.crop_area", "data.mixup_alpha")
# The choices that a paper lists first, since the others are measured against them.
PLAIN = ("iid", "none", "mean", "fedavg")


def is_scenario(key: str) -> bool:
    """Whether a key says what data the clients hold, or how they misbehave. Only methods in one scenario are ranked."""
    return within(key, SCENARIO) and key not in PREPROCESSING


@dataclass(frozen=True)
class Axes:
    rows: list[str]
    columns: list[str]
    scenario: list[str]
    """The keys of the scenario that differ, wherever they stand."""

    @classmethod
    def of(cls, groups: Sequence[RunGroup], options: ReportOptions) -> "Axes":
        known, given = {METHOD, *(key for group in groups for key in group.settings)}, options.rows + options.columns
        free = [key for key in differing(groups) if not within(key, options.over) and len(_values(groups, key)) > 1]

        def expanded(flag: str, names: Sequence[str]) -> list[str]:
            keys = []
            for name in names:
                if name in SEEDS:
                    raise ConfigError(f"--{flag} {name}: seeds are averaged. To see one alone, use --where {name}=0")
                if not any(within(key, [name]) for key in known):
                    raise ConfigError(f"--{flag} {name}: is no setting of these runs. {nearest(name, known, free)}")
                inner = [key for key in free if within(key, [name]) and key not in (*given, *PREPROCESSING)]
                # An algorithm's own settings are its grid, and no rows of their own.
                inner = [] if name == "algorithm" else inner
                keys += distinguishing(groups, inner, [name] if name in known else []) or [min(known_in(name))]
            return list(dict.fromkeys(keys))

        def known_in(section: str) -> list[str]:
            return [key for key in known if within(key, [section])]

        rows, columns = expanded("rows", options.rows), expanded("columns", options.columns)
        scenario = [key for key in free if is_scenario(key)]
        if not columns:
            # Versions of the data go in the rows, as those of code do.
            chosen = [key for key in scenario if key != DATA]
            columns = [key for key in distinguishing(groups, chosen, rows) if key not in rows]
        if not rows:
            rows = [METHOD] if set(NAMING).isdisjoint(columns) else distinguishing(groups, scenario)
        return cls([key for key in rows if key not in columns] or ["data"], columns, scenario)

    @property
    def is_transposed(self) -> bool:
        """Whether what is compared stands side by side in a row, and not in a column."""
        if set(NAMING) & set(self.columns):
            return True
        return all(map(is_scenario, self.rows)) and not all(map(is_scenario, self.columns))

    def contest(self, group: RunGroup) -> tuple[str, ...]:
        """Equal for the groups that are compared with each other: those of one column, on the same data."""
        return group.values_of([*(self.rows if self.is_transposed else self.columns), *self.scenario])


def _values(groups: Sequence[RunGroup], key: str) -> set[str]:
    return {group.cell(key) for group in groups}


@dataclass(frozen=True)
class Part:
    """What a heading says of one section of the config."""

    keys: list[str]
    text: str
    names: frozenset[str]
    """What else the user may call it."""


@dataclass(frozen=True)
class Line:
    """A row or a column."""

    parts: list[Part]
    groups: list[RunGroup]

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(part.text for part in self.parts if part.text)

    @property
    def heading(self) -> str:
        return ", ".join(self.texts)

    def is_called(self, name: str, part: Part) -> bool:
        """By its words, by its value as typed, or by conditions that speak of this part."""
        if name in (self.heading, part.text, *part.names):
            return True
        conditions, sections = conditions_in(name), set(map(_section, part.keys))
        is_meant = any(_section(condition.key) in sections for condition in conditions)
        return is_meant and all(each.holds(group.runs[0]) for each in conditions for group in self.groups)

    def answers_to(self, name: str) -> bool:
        return any(self.is_called(name, part) for part in self.parts)


@dataclass(frozen=True)
class Grid:
    axes: Axes
    corner: str
    """The heading of the rows' headings."""
    rows: list[Line]
    columns: list[Line]
    cells: dict[tuple[int, int], RunGroup]
    """By row and column."""

    @classmethod
    def of(cls, groups: Sequence[RunGroup], axes: Axes, options: ReportOptions, notes: Notes) -> "Grid":
        """No two groups share a cell: whatever else tells them apart is added to the heading of what is compared."""
        keys = sorted(differing(groups), key=lambda key: within(key, options.over))
        compared, others = (axes.columns, axes.rows) if axes.is_transposed else (axes.rows, axes.columns)
        pair = [
            [line for own in _by(groups, compared) for line in _separated(own, compared, others, keys, options)],
            [_line(own, others, [], options) for own in _by(groups, others)],
        ]
        rows, columns = (_ordered(lines, options.order) for lines in (pair[::-1] if axes.is_transposed else pair))
        _check_names([*rows, *columns], groups, options, notes)
        row_of, column_of = (
            {id(g): k for k, line in enumerate(lines) for g in line.groups} for lines in (rows, columns)
        )
        titles = [options.headings.get(own[0]) or title_of(own[0]) for own in _sections(axes.rows)]
        cells = {(row_of[id(group)], column_of[id(group)]): group for group in groups}
        return cls(axes, ", ".join(titles), rows, columns, cells)

    @property
    def compared(self) -> list[Line]:
        """Usually the rows, which are usually the methods."""
        return self.columns if self.axes.is_transposed else self.rows

    def contests(self) -> list[dict[tuple[int, int], RunGroup]]:
        """The cells that are compared with each other."""
        found: dict[tuple[str, ...], dict[tuple[int, int], RunGroup]] = {}
        for place, group in self.cells.items():
            found.setdefault(self.axes.contest(group), {})[place] = group
        return list(found.values())


def _section(key: str) -> str:
    return METHOD if within(key, NAMING) else key.partition(".")[0]


def _sections(keys: Sequence[str]) -> list[list[str]]:
    """A choice and its keys make one part of a heading."""
    found: dict[str, list[str]] = {}
    for key in keys:
        found.setdefault(key.partition(".")[0], []).append(key)
    return list(found.values())


def _by(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[list[RunGroup]]:
    found: dict[tuple[str, ...], list[RunGroup]] = {}
    for group in groups:
        found.setdefault(group.values_of(keys), []).append(group)
    return list(found.values())


def _separated(
    groups: list[RunGroup], own: list[str], others: list[str], keys: list[str], options: ReportOptions
) -> Iterator[Line]:
    """One line, or several if its cells would otherwise hold several groups."""
    cells = _by(groups, others)
    crowding = [key for key in keys if any(len({group.cell(key) for group in cell}) > 1 for cell in cells)]
    extra = distinguishing(groups, crowding, others)[len(others) :]
    for alike in _by(groups, extra):
        # Values that look the same, as 1 and "1" do, leave only a count to tell them apart.
        seen, layers = Counter[tuple[str, ...]](), dict[int, list[RunGroup]]()
        for group in alike:
            seen[group.values_of(others)] += 1
            layers.setdefault(seen[group.values_of(others)], []).append(group)
        for count, layer in layers.items():
            line = _line(layer, own, extra, options)
            yield line if count == 1 else replace(line, parts=[*line.parts, Part([], str(count), frozenset())])


def _line(groups: list[RunGroup], keys: list[str], extra: list[str], options: ReportOptions) -> Line:
    first, parts = groups[0], []
    for own in (*_sections(keys), *_sections(extra)):
        if own[0] in keys or any(key in first.settings for key in own):
            text = heading_of(first.settings, own, options.headings, begins=own[0] in keys)
            names = {text, first.name(own[0])} if own[0] in keys else {text}
            parts.append(Part(own, text, frozenset(names)))
    line = Line(parts, groups)
    # The name with the most conditions wins. One that speaks of several parts is written once.
    names_given = sorted(options.headings, key=lambda name: -len(conditions_in(name)))
    calling = [next((name for name in names_given if line.is_called(name, part)), None) for part in parts]
    texts = [
        part.text if name is None else "" if name in calling[:place] else options.headings[name]
        for place, (part, name) in enumerate(zip(parts, calling, strict=True))
    ]
    renamed = [Part(p.keys, text, p.names | {line.heading}) for p, text in zip(parts, texts, strict=True)]
    return Line(renamed, groups)


def _ordered(lines: list[Line], order: Sequence[str]) -> list[Line]:
    def rank(line: Line, part: Part) -> tuple[Any, ...]:
        group, asked = line.groups[0], (place for place, name in enumerate(order) if line.is_called(name, part))
        values = [group.settings.get(key) if key not in NAMING else group.name(key).casefold() for key in part.keys]
        is_plain = any(value in PLAIN for value in values)
        return next(asked, math.inf), not is_plain, list(map(in_order, values))

    return sorted(lines, key=lambda line: [rank(line, part) for part in line.parts])


def _check_names(lines: list[Line], groups: Sequence[RunGroup], options: ReportOptions, notes: Notes) -> None:
    """A name that nothing answers to may be a typo. With a filter, it may well be meant for the runs left out."""
    keys = {METHOD, *(key for group in groups for key in (*group.settings, *group.runs[0].scores))}
    for flag, names in {"--order": options.order, "--headings": options.headings.keys() - keys}.items():
        for name in sorted(names) if not options.where else ():
            if not any(line.answers_to(name) for line in lines):
                notes.warn(f"{flag} {name}: names no row or column. {nearest_heading(name, lines)}")


def nearest_heading(name: str, lines: Sequence[Line]) -> str:
    headings = [line.heading for line in lines if line.heading]
    return nearest(name, headings, headings[:12])
