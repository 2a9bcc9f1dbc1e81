"""From a table's cells to samples: numbers as they are, categories one-hot, and a flag for each missing number."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.checks.spellings import check_spellings
from simulator.data.files.cache import joined
from simulator.data.files.tables import numbers
from simulator.data.files.tables.profile import MOST_CATEGORIES, OTHER, Profile
from simulator.data.files.tables.table import CELLS_A_CHUNK, Chunk, Decimal, Table, trimmed
from simulator.data.lazy import Features
from simulator.data.samples import Samples, Source
from simulator.data.sources.columns import Columns
from simulator.data.sources.latest import TIME_NAME, holds_dates, splits_by_time
from simulator.data.sources.reader import SPLITS
from simulator.data.sources.survey import survey
from simulator.errors import ConfigError, nearest
from simulator.notes import Notes, counted, some

MOST_FEATURES = 200_000
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|key|index|idx|no|nr|row|mrn)($|[\W_]))|[a-z]I[dD]$")
# Fewer rows may all differ by chance.
ROWS_TO_TELL, FEW_ROWS = 20, 5


class _Feature(NamedTuple):
    profile: Profile
    decimal: Decimal | None
    """None for categories."""

    @property
    def names(self) -> list[str]:
        name = self.profile.name
        if self.decimal is None:
            return [f"{name}={value}" for value in sorted(self.profile.values)]
        return [name, f"{name} is missing"][: 1 + bool(self.profile.missing + self.profile.infinite)]


def tabulate(table: Table, columns: Columns, x: Features | None = None) -> Source:
    """The table's samples. If they come with features `x` of their own, only the columns with a role are read."""
    keys = {"label": columns.label, "client": columns.client, "group": columns.group, "split": columns.split}
    keys["split_by"] = columns.split_by
    roles = {key: table.find(name, f"data.{key}") for key, name in keys.items() if name is not None}
    candidates = _candidates(table, columns, roles) if x is None else []
    wanted = list(dict.fromkeys([*candidates, *roles.values()]))
    surveyed = survey(table, wanted, roles.values(), _to_skim(table, columns, candidates, roles))
    profiles, places, notes = surveyed.profiles, surveyed.places, Notes(table.notes)
    texts = {key: trimmed(surveyed.texts[column]) for key, column in roles.items()}
    labels = [profiles[roles["label"]]] if "label" in roles else []
    if labels and labels[0].holds_classes():
        texts["label"] = _with_spaces(labels.pop(), texts["label"], surveyed.texts[roles["label"]])

    numeric = _numeric(table, columns, [*(profiles[column] for column in candidates), *labels], notes)
    in_file = {mark for column in numeric for mark in OTHER if mark in profiles[column].first}
    typed = columns.decimal_of(table)
    marks = {column: profiles[column].decimal(typed, in_file, "Say data.decimal=point or comma") for column in numeric}
    values = {
        key: _role(key, profiles[column], places, texts[key], marks.get(column), notes)
        for key, column in roles.items()
        if key != "split_by"
    }
    if "split_by" in roles:
        values["split"] = splits_by_time(profiles[roles["split_by"]], places, texts["split_by"], columns, notes)

    facts, is_number, origins = {}, None, list[str]()
    if x is None:
        features = [_Feature(profiles[column], marks.get(column)) for column in candidates]
        if columns.test_fraction and not ("split" in values and (values["split"] != "train").any()):
            _check_dates(features, notes)
        features = [each for each in features if _is_useful(each, bool(columns.features), notes)]
        names = [name for feature in features for name in feature.names]
        if not 0 < len(names) <= MOST_FEATURES:
            raise ConfigError(f"{table.source}: gives {len(names):,} features, and it takes 1 to {MOST_FEATURES:,}")
        x = joined(_encoded(surveyed.chunks(), wanted, features))
        is_number = np.array([bool(each.decimal) and not k for each in features for k in range(len(each.names))])
        facts, origins = {"features": names}, [each.profile.name for each in features for _ in each.names]
        notes.info(_described(features))
    samples = Samples(x, values.get("label", np.zeros(len(x), int)), values.get("client"), group=values.get("group"))
    splits = (
        _by_split(table, samples, values["split"], places, "split_by" in roles)
        if "split" in values
        else {"train": samples}
    )
    return Source(
        splits,
        test_fraction=columns.test_fraction,
        notes=tuple(notes),
        encoding=facts,
        numeric=is_number,
        positive=columns.positive,
        columns=tuple(origins),
        has_cut_val="split_by" in roles,
    )


def _to_skim(table: Table, columns: Columns, candidates: list[int], roles: dict[str, int]) -> set[int]:
    """The columns of which only the numbers matter, if they hold numbers."""
    if columns.decimal_of(table) == "comma":
        return set()
    as_text = {table.find(name, "data.categorical") for name in columns.named("categorical")}
    as_text |= {column for key, column in roles.items() if key != "label"}
    return {k for k in (*candidates, *roles.values()) if k not in as_text and not TIME_NAME.search(table.names[k])}


def _with_spaces(profile: Profile, cells: Any, untrimmed: Any) -> Any:
    """Among an alphabet's labels, a space is one too. In a CSV file it may only be padding."""
    if profile.table.unit != "row" or max(map(len, profile.values)) > 1:
        return cells
    return pc.if_else(pc.equal(pc.utf8_length(untrimmed), 1), untrimmed, cells)


def _candidates(table: Table, columns: Columns, roles: dict[str, int]) -> list[int]:
    """The columns that may give features, in the order of `data.features` or else of the file."""
    ignored = {table.find(name, "data.ignore") for name in columns.named("ignore")}
    chosen = [table.find(name, "data.features") for name in columns.named("features")]
    if "label" in roles and (clash := [key for key, column in roles.items() if column == roles["label"]][1:]):
        raise ConfigError(f"data.{clash[0]}: is the label's column too")
    if roles.get("label") in chosen:
        raise ConfigError(f"data.features: includes the label, {columns.label}")
    others = [column for column in range(len(table.names)) if column not in roles.values()]
    return [column for column in dict.fromkeys(chosen or others) if column not in ignored]


def _numeric(table: Table, columns: Columns, profiles: list[Profile], notes: Notes) -> list[int]:
    """The columns that hold numbers."""
    categorical, forced = (
        {table.find(name, f"data.{key}") for name in columns.named(key)} for key in ("categorical", "numeric")
    )
    if both := categorical & forced:
        raise ConfigError(f"data.numeric: {table.names[min(both)]} is in data.categorical too")
    found = []
    for profile in (profile for profile in profiles if profile.column not in categorical):
        if profile.column in forced and "text" in profile.first:
            raise profile.fault("text", "is not a number, and the column is in data.numeric")
        if profile.column in forced or profile.is_numeric("name the column in data.categorical"):
            found.append(profile.column)
        elif profile.has_mostly_numbers():
            fault = profile.fault(
                next(kind for kind in ("text", "code", "infinite") if kind in profile.first),
                "makes the column categories",
            )
            notes.warn(f"{fault}, though most of its values are numbers. Say data.categorical or data.numeric")
    return found


def _finite(profiles: list[Profile], places: np.ndarray, columns: list[Any], decimal: Decimal) -> np.ndarray:
    """The numbers [columns, rows]. They are parsed at once, since a table may have far more columns than rows."""
    values = numbers.parsed(pa.concat_arrays(columns), decimal).reshape(len(columns), -1)
    if (large := np.abs(values) > np.finfo(np.float32).max).any():
        k, row = divmod(int(large.argmax()), len(places))
        cause = f"{columns[k][row].as_py()!r} is too large for float32"
        raise profiles[k].table.fault(places[row], profiles[k].column, cause)
    return values


def _role(
    key: str, profile: Profile, places: np.ndarray, cells: Any, decimal: Decimal | None, notes: Notes
) -> np.ndarray:
    """A column's labels, ids or splits."""
    if key == "label" and decimal:
        if profile.missing:
            raise profile.fault("missing", "is no label. Give the row one, or remove it")
        if profile.infinite:
            raise profile.fault("infinite", "is no label. Give the row a finite one, or remove it")
        values = _finite([profile], places, [cells], decimal)[0]
        if np.abs(values).max() > 2**53 and len(np.unique(values)) < len(pc.unique(cells)):
            raise ConfigError(f"{profile.table.source}: labels this long must be named in data.categorical")
        return values
    encoded = pc.dictionary_encode(cells)
    names, codes = np.array(encoded.dictionary.to_pylist()), np.asarray(encoded.indices)
    if key == "split":
        names = np.array([SPLITS.get(name.lower(), "") for name in names])
    if (empty := (names == "")[codes]).any():
        text = cells[int(empty.argmax())].as_py()
        cause = f"{text!r} is not a split. {nearest(text, ['train', 'val', 'test'])}" if text else f"has no {key}"
        raise profile.table.fault(places[empty.argmax()], profile.column, cause)
    if key != "split":
        if profile.missing and not (key == "label" and profile.holds_classes()):
            notes.warn(f"{profile.fault('missing', f'is taken for a {key} of that name')}")
        if key == "group":  # Labels and clients are checked for every source.
            check_spellings(names.tolist(), f"groups of column {profile.name}", notes)
        may_be_totals = key != "group" and not profile.holds_classes() and not profile.table.parts
        if may_be_totals and (rows := np.bincount(codes))[codes[-1]] == 1 and np.median(rows) >= FEW_ROWS:
            fault = profile.table.fault(places[-1], profile.column, f"is the only row of the {key} {names[codes[-1]]}")
            notes.warn(f"{fault}. If it holds totals, remove it")
    if key == "label":
        counts = sorted(zip(names, np.bincount(codes), strict=True))
        notes.info(f"classes: {some([f'{name} ({count:,})' for name, count in counts])}")
    if key != "label" and not profile.first.keys() & {"not whole", "code", "either"} and max(map(len, names)) < 19:
        names = np.array([int(re.split("[.,]", name)[0]) for name in names])
    return names[codes]


def _is_useful(feature: _Feature, chosen: bool, notes: Notes) -> bool:
    """Whether to keep a column. Each that is left out, or that looks like an id, gets a warning."""
    profile, reason = feature.profile, None
    differs = profile.rows >= ROWS_TO_TELL and profile.distinct >= 0.95 * profile.rows
    if profile.missing == profile.rows and (feature.decimal or not profile.name):
        if profile.name:
            notes.warn(f"column {profile.name} is empty, so it is left out")
        return False
    if not profile.name:
        reason = f"column {profile.column + 1} has no name"
    elif feature.decimal is None and differs and not chosen:
        reason = f"column {profile.name} is text that differs in nearly every row, like an id"
    elif feature.decimal is None and len(profile.values) > MOST_CATEGORIES:
        raise ConfigError(
            f"{profile.table.source}, column {profile.name}: has over {MOST_CATEGORIES:,} categories, the limit. "
            + (
                "Add it to data.ignore, or to test on the latest rows, name it in data.split_by"
                if holds_dates(profile, False)
                else "Add it to data.ignore, or if it names a patient or the like, say data.group"
            )
        )
    elif ID_NAME.search(profile.name) or (differs and "not whole" not in profile.first and _is_dense(profile)):
        notes.warn(f"column {profile.name} looks like an id. If it is one, name it in data.ignore or data.group")
    if feature.decimal and profile.infinite and not reason:
        cause = f"counts as missing, in {counted(profile.infinite, 'row')}. To keep them, write a finite number"
        notes.warn(str(profile.fault("infinite", cause)))
    if reason:
        notes.warn(f"{reason}, so it is left out")
    elif feature.decimal is None:
        check_spellings(profile.values, f"categories of column {profile.name}", notes, fold_case=False)
    return reason is None


def _check_dates(features: list[_Feature], notes: Notes) -> None:
    """For a table whose test rows are drawn at random."""
    if names := [f.profile.name for f in features if f.profile.name and holds_dates(f.profile, bool(f.decimal))]:
        notes.warn(
            f"there are dates in {some(names)}, but the test rows are drawn at random, so training sees their days "
            f"and later ones. To test on the latest rows, say data.split_by={names[0]}; if time doesn't matter, "
            "name them in data.ignore"
        )


def _is_dense(profile: Profile) -> bool:
    """Whether its whole numbers fill their range, as a counter's do."""
    return np.ptp([float(re.split("[.,]", value)[0]) for value in profile.values]) < 2 * profile.rows


def _encoded(chunks: Iterator[Chunk], wanted: list[int], features: list[_Feature]) -> Iterator[np.ndarray]:
    widths, at = np.array([len(each.names) for each in features]), {column: k for k, column in enumerate(wanted)}
    firsts, size = np.cumsum(widths) - widths, 16 * CELLS_A_CHUNK // widths.sum() + 1
    categories = {k: pa.array(sorted(each.profile.values)) for k, each in enumerate(features) if not each.decimal}
    by_mark = {mark: [k for k, each in enumerate(features) if each.decimal == mark] for mark in OTHER}
    for chunk in chunks:
        for start in range(0, len(chunk.places), size):
            places = chunk.places[start : start + size]
            cells = [chunk.columns[at[each.profile.column]][start : start + size] for each in features]
            x = np.zeros((widths.sum(), len(places)), np.float32)
            for k, values in categories.items():
                x[firsts[k] + np.asarray(pc.index_in(cells[k], values)), np.arange(len(places))] = 1
            for mark, own in by_mark.items():
                for k in own:
                    if isinstance(cells[k], np.ndarray):
                        x[firsts[k]] = cells[k]
                if text := [k for k in own if not isinstance(cells[k], np.ndarray)]:
                    profiles = [features[k].profile for k in text]
                    x[firsts[text]] = _finite(profiles, places, [cells[k] for k in text], mark)
                flagged = firsts[own][widths[own] > 1]
                x[flagged + 1] = np.isnan(x[flagged])
            yield np.ascontiguousarray(x.T)


def _described(features: list[_Feature]) -> str:
    kinds = {
        "numbers": [each.profile.name for each in features if each.decimal],
        "categories": [f"{each.profile.name} ({len(each.names)})" for each in features if not each.decimal],
        "missing numbers": [
            f"{f.profile.name} ({f.profile.missing + f.profile.infinite:,})"
            for f in features
            if f.decimal and f.names[1:]
        ],
    }
    return "; ".join(f"{kind}: {some(names)}" for kind, names in kinds.items() if names)


def _by_split(
    table: Table, samples: Samples, splits: np.ndarray, places: np.ndarray, by_time: bool
) -> dict[str, Samples]:
    cause = ", since data.split_by cuts through it. Leave out data.group" if by_time else ""
    if samples.group is not None:
        _, first, groups = np.unique(samples.group, return_index=True, return_inverse=True)
        if (astray := splits != splits[first][groups]).any():
            row = astray.argmax()
            raise ConfigError(
                f"{table.where(places[row])}: group {samples.group[row]} is in the {splits[row]} split "
                f"here, and in {splits[first][groups][row]} above{cause}"
            )
    return {str(name): samples[splits == name] for name in np.unique(splits)}
