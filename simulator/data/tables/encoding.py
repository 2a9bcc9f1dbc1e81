"""From a table's cells to samples: which column has which role, and how each feature is encoded."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from simulator.data.checks.spellings import matched
from simulator.data.columns import Stored
from simulator.data.files.cache import joined
from simulator.data.reader import SPLITS
from simulator.data.samples import NEW_RUN, Purpose, Samples, Source
from simulator.data.tables.columns import Columns
from simulator.data.tables.dates import TIME_NAME, splits_by_time, time_ranks
from simulator.data.tables.features import Feature, Known, described, encoded, finite, gaps_of, known_columns
from simulator.data.tables.numbers import MISSING
from simulator.data.tables.profile import OTHER, Profile
from simulator.data.tables.scan import scan
from simulator.data.tables.screening import Screen
from simulator.data.tables.table import CELLS_A_CHUNK, Decimal, Table, trimmed
from simulator.data.tables.windows import windows_of
from simulator.errors import ConfigError, nearest
from simulator.notes import QUESTION, Notes, counted, some, typed

MOST_FEATURES = 200_000
ROLES = ("label", "client", "group", "split", "split_by")
TIMES = {"split_by": "data.split_by", "time": "stream.column"}
MOST_IDS = 2**24  # Features are float32.


def tabulate(table: Table, columns: Columns, x: Stored | None = None, purpose: Purpose = NEW_RUN) -> Source:
    """The table's samples. If they come with features `x` of their own, only the columns with a role are read."""
    roles = {key: table.find(name, f"data.{key}") for key in ROLES for name in columns.named(key)[:1]}
    more = {f"label {place}": table.find(name, "data.label") for place, name in enumerate(columns.labels) if place}
    roles |= more | ({"time": table.find(purpose.time, "stream.column")} if purpose.time else {})
    ids = [table.find(name, "data.ids") for name in columns.named("ids")] if x is None else []
    if (columns.window or columns.ids) and x is not None:
        raise ConfigError("data.window and data.ids are for a table whose columns are the features")
    known = known_columns(table, purpose.encoding.get("features", [])) if x is None else {}
    candidates = list(known) or (_candidates(table, columns, roles) if x is None else [])
    # A forecast also goes by the labels so far.
    own_past = [column for key, column in roles.items() if key.startswith("label")] if columns.window else []
    candidates = list(dict.fromkeys([*ids, *candidates, *own_past]))
    wanted = list(dict.fromkeys([*candidates, *roles.values()]))
    categorical, forced = _kinds(table, columns, known)
    categorical, forced = categorical | {*ids}, (forced | {*own_past}) - {*ids}
    surveyed = scan(table, wanted, [*roles.values(), *ids], _to_skim(table, columns, candidates, roles) - categorical)
    profiles, places, notes = surveyed.profiles, surveyed.places, Notes(table.notes)
    if x is None and roles and (totals := surveyed.totals or surveyed.subtotals()):
        fault = f"{some([table.where(place) for place in totals])}: holds the totals of the rows above"
        if purpose.mends(fault, "it is left out", notes):
            return tabulate(replace(table.without(totals), notes=tuple(notes)), columns, x, purpose)
    texts = {key: trimmed(surveyed.texts[column]) for key, column in roles.items()}
    labels = [profiles[roles["label"]]] if "label" in roles else []
    if more:
        labels += [profiles[column] for column in more.values()]
        forced |= {profile.column for profile in labels}
    elif labels and not own_past and labels[0].holds_classes():
        texts["label"] = _with_spaces(labels.pop(), texts["label"], surveyed.texts[roles["label"]])

    numeric = _numeric([*(profiles[column] for column in candidates), *labels], categorical, forced)
    in_file = {mark for column in numeric for mark in OTHER if mark in profiles[column].first}
    mark = columns.decimal_of(table)
    marks = {column: profiles[column].decimal(mark, in_file, "Say data.decimal=point or comma") for column in numeric}
    values = {
        key: _role(key.split()[0], profiles[column], places, texts[key], marks.get(column), notes)
        for key, column in roles.items()
        if key not in TIMES
    }
    times = {
        key: time_ranks(TIMES[key], profiles[roles[key]], places, texts[key], columns) for key in TIMES.keys() & roles
    }
    if "split_by" in roles:
        values["split"] = splits_by_time(
            profiles[roles["split_by"]], times["split_by"], texts["split_by"], columns, notes
        )

    source = Source({}, test_fraction=columns.test_fraction, positive=columns.positive, has_cut_val="split_by" in roles)
    if x is None:
        screen = Screen(surveyed, values, columns, purpose, notes)
        features = [
            _ids(profiles[column], trimmed(surveyed.texts[column]), screen)
            if column in ids
            else _feature(profiles[column], marks.get(column), known.get(column), screen)
            for column in candidates
            if known or column in (*ids, *own_past) or screen.keeps(profiles[column], marks.get(column))
        ]
        source = _with_features(source, features, table, notes)
        x = joined(encoded(surveyed.chunks(), wanted, features))
    y = np.stack([values[key] for key in ("label", *more)], 1) if more else values.get("label", np.zeros(len(x), int))
    samples = Samples(
        x, y, values.get("client"), group=values.get("group"), time=times.get("time", times.get("split_by"))
    )
    splits = values.get("split", np.full(len(x), "train"))
    if columns.window:
        for key in values.keys() & {"client", "group"}:  # One series must not be cut by its spellings.
            values[key] = _in_one_spelling(values[key], key, columns, purpose)
        past, future = windows_of(table, places, values, times["split_by"], columns.window, columns.horizon)
        chunks = np.array_split(past, 1 + past.size * x.shape[1] // CELLS_A_CHUNK)
        windows = joined(np.asarray(x[rows.ravel()]).reshape(*rows.shape, -1) for rows in chunks)
        samples = replace(
            replace(samples, x=y)[now := past[:, -1]], x=windows, y=y[future].reshape(len(now), -1), group=None
        )
        splits, places = splits[now], places[now]
        source = replace(source, encoding=source.encoding | {"window": columns.window})
        notes.info(f"{len(now):,} samples have {columns.window} rows each, and predict the next {columns.horizon}")
    if (
        "label" in roles
        and (unlabelled := _unlabelled(profiles[roles["label"]], samples.y, columns, purpose, notes)).any()
    ):
        samples, splits, places = samples[~unlabelled], splits[~unlabelled], places[~unlabelled]
    if samples.y.dtype.kind == "U":
        counts = zip(*np.unique(samples.y, return_counts=True), strict=True)
        notes.info(f"labels: {some([f'{name} ({count:,})' for name, count in counts])}")
    by_split = (
        _by_split(table, samples, splits, places, "split_by" in roles) if "split" in values else {"train": samples}
    )
    return replace(source, splits=by_split, notes=tuple(notes))


def _kinds(table: Table, columns: Columns, known: dict[int, Known]) -> tuple[set[int], set[int]]:
    """The columns that must be read as categories, and as numbers."""
    categorical, numeric = (
        {table.find(name, f"data.{key}") for key in keys for name in columns.named(key)}
        for keys in (("categorical", "categories"), ("numeric", "scaling"))
    )
    if both := categorical & numeric:
        raise ConfigError(f"data.numeric: {table.names[min(both)]} is in data.categorical too")
    for key in ("merge", "distinct"):
        for name in set(columns.named(key)) - set(ROLES):
            table.find(name, f"data.{key}")
    trained = {column for column, own in known.items() if own.categories}
    return (categorical - known.keys()) | trained, (numeric | known.keys()) - trained


def _feature(profile: Profile, decimal: Decimal | None, known: Known | None, screen: Screen) -> Feature:
    name, columns, purpose, notes = profile.name, screen.columns, screen.purpose, screen.notes
    if decimal:
        if profile.infinite:
            notes.info(str(profile.fault("infinite", f"counts as missing, in {counted(profile.infinite, 'row')}")))
        has_flag = known.has_flag if known else purpose.is_private or bool(profile.missing + profile.infinite)
        return Feature(profile, decimal, [], has_flag)
    values = sorted(profile.values)
    if listed := known.categories if known else [str(each) for each in columns.given("categories", name) or ()]:
        if others := [value for value, place in zip(values, matched(values, listed), strict=True) if place < 0]:
            notes.info(f"column {name}: {some(list(map(repr, others)))} count as none of its categories")
        return Feature(profile, None, listed)
    if profile.has_mostly_numbers() and not columns.names_as_feature(name):
        kind = next(kind for kind in ("text", "code", "infinite") if kind in profile.first)
        as_numbers = "mend that cell" if kind == "text" else f"say {columns.adding('numeric', name)}"
        notes.ask(
            f"{profile.fault(kind, 'is no plain number, though most values of the column are')}. If they are "
            f"categories, say {columns.adding('categorical', name)}. If they are numbers, {as_numbers}"
        )
    merged = columns.spellings(values, f"categories of column {name}", name, purpose, notes)
    return Feature(profile, None, sorted({merged.get(value, value) for value in values}))


def _ids(profile: Profile, cells: Any, screen: Screen) -> Feature:
    name, purpose = profile.name, screen.purpose
    listed = purpose.encoding.get("ids", {}).get(name) or screen.columns.given("categories", name)
    if not (purpose.takes_ids or purpose.encoding):
        raise ConfigError("data.ids: this model would take ids for magnitudes. Use model=recommender, or your own")
    if purpose.is_private and not listed:
        raise ConfigError(f"data.ids: under privacy, the ids of {name} must be listed in data.categories")
    ids = list(map(str, listed or sorted(filter(None, pc.unique(cells).to_pylist()))))
    if not 0 < len(ids) < MOST_IDS:
        raise ConfigError(f"data.ids: column {name} has {len(ids):,} ids, and it takes 1 to {MOST_IDS - 1:,}")
    return Feature(profile, None, [], ids=ids)


def _with_features(source: Source, features: list[Feature], table: Table, notes: Notes) -> Source:
    names = [name for feature in features for name in feature.names]
    if not 0 < len(names) <= MOST_FEATURES:
        asked = [line.removeprefix(QUESTION) for line in notes if line.startswith(QUESTION)]
        advice = "" if names else f". {asked[0]}" if asked else ". Name the columns to use in data.features"
        raise ConfigError(f"{table.source}: gives {len(names):,} features, and it takes 1 to {MOST_FEATURES:,}{advice}")
    notes.info(described(features))
    ids = {each.profile.name: each.ids for each in features if each.ids}
    return replace(
        source,
        encoding={"features": names} | ({"ids": ids} if ids else {}),
        numeric=np.array([bool(each.decimal) and not k for each in features for k in range(len(each.names))]),
        gaps=gaps_of(features),
        columns=tuple(each.profile.name for each in features for _ in each.names),
    )


def _unlabelled(profile: Profile, labels: np.ndarray, columns: Columns, purpose: Purpose, notes: Notes) -> np.ndarray:
    """The rows without a label. A word such as `none` may be a class, so it counts only if the user says so."""
    word = str(columns.unlabelled)
    if labels.dtype.kind != "U":
        unlabelled = np.isnan(labels).reshape(len(labels), -1).any(1)
    else:
        unlabelled = (labels == "") | ((labels == word) & (word not in ("auto", "none")))
        words = [each for each in profile.values if each and each.lower() in MISSING and each.lower() != "none"]
        if words and word == "auto" and not (profile.holds_classes() or columns.classes or purpose.encoding):
            notes.ask(
                f"column {profile.name} has the label {words[0]!r}. If that means no label, say "
                f"{typed('data.unlabelled', words[0])}. If it is a class, say data.unlabelled=none"
            )
    if unlabelled.all():
        raise ConfigError(f"{profile.table.source}, column {profile.name}: no row has a label")
    if unlabelled.any():
        notes.info(f"column {profile.name} has no label in {counted(int(unlabelled.sum()), 'row')}, left out")
    return unlabelled


def _to_skim(table: Table, columns: Columns, candidates: list[int], roles: dict[str, int]) -> set[int]:
    """The columns of which only the numbers matter, if they hold numbers."""
    if columns.decimal_of(table) == "comma":
        return set()
    as_text = {column for key, column in roles.items() if not key.startswith("label")}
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
        raise ConfigError(f"data.{clash[0].split()[0]}: is the label's column too")
    if labels := [column for key, column in roles.items() if key.startswith("label") and column in chosen]:
        raise ConfigError(f"data.features: includes the label, {table.names[labels[0]]}")
    others = [column for column in range(len(table.names)) if column not in roles.values()]
    return [column for column in dict.fromkeys(chosen or others) if column not in ignored]


def _numeric(profiles: list[Profile], categorical: Collection[int], forced: Collection[int]) -> list[int]:
    """The columns that hold numbers."""
    found = []
    for profile in (profile for profile in profiles if profile.column not in categorical):
        if profile.column in forced and "text" in profile.first:
            raise profile.fault("text", "is not a number, as the column must hold")
        if profile.column in forced or profile.is_numeric("name the column in data.categorical"):
            found.append(profile.column)
    return found


def _role(
    key: str, profile: Profile, places: np.ndarray, cells: Any, decimal: Decimal | None, notes: Notes
) -> np.ndarray:
    """A column's labels, ids or splits. A missing label is NaN or empty."""
    if key == "label" and decimal:
        if profile.infinite:
            raise profile.fault("infinite", "is no label. Give the row a finite one, or remove it")
        values = finite([profile], places, [cells], decimal)[0]
        if (np.abs(values) > 2**53).any() and len(np.unique(values)) < len(pc.unique(cells)):
            raise ConfigError(f"{profile.table.source}: labels this long must be named in data.categorical")
        return values
    words = pc.dictionary_encode(cells)
    names, codes = np.array(words.dictionary.to_pylist()), np.asarray(words.indices)
    if key == "split":
        names = np.array([SPLITS.get(name.lower(), "") for name in names])
    if key != "label" and (empty := (names == "")[codes]).any():
        text = cells[int(empty.argmax())].as_py()
        cause = f"{text!r} is not a split. {nearest(text, ['train', 'val', 'test'])}" if text else f"has no {key}"
        raise profile.table.fault(places[empty.argmax()], profile.column, cause)
    if key in ("client", "group") and profile.missing:
        notes.warn(f"{profile.fault('missing', f'is taken for a {key} of that name')}")
    if key != "label" and not profile.first.keys() & {"not whole", "code", "either"} and max(map(len, names)) < 19:
        names = np.array([int(re.split("[.,]", name)[0]) for name in names])
    return names[codes]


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


def _in_one_spelling(names: np.ndarray, role: str, columns: Columns, purpose: Purpose) -> np.ndarray:
    """As the source will be unified, which also says so."""
    known, places = np.unique(names.astype(str), return_inverse=True)
    merged = columns.spellings(known.tolist(), f"{role}s", getattr(columns, role) or role, purpose, Notes())
    return np.array([merged.get(name, name) for name in known.tolist()])[places]
