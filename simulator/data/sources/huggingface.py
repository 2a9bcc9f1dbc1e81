"""A data set of Hugging Face's `datasets`, by name, from a folder or from a file: pictures, arrays, text or a table."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from simulator.choices import Reasons, option
from simulator.data.files.cache import joined
from simulator.data.files.pictures import Decoding
from simulator.data.inputs import INPUT_IDS
from simulator.data.lazy import Features
from simulator.data.reader import NEW_RUN, SPLITS, Names, Purpose
from simulator.data.samples import Source, with_samples
from simulator.data.sources import arrays
from simulator.data.sources.text_rows import LENGTH, as_counts, as_rows
from simulator.data.sources.tokens import LONGEST, last_only, tokenized, windows
from simulator.data.sources.trees import Given, Leaves, as_features, as_labels
from simulator.data.tables.columns import Columns
from simulator.data.tables.table import Table, of_arrow
from simulator.errors import ConfigError, naming, needs_extra, refusing, require
from simulator.notes import Notes

SPLIT, BATCH = "(split)", 4096
# By a file's suffix, the method of `datasets.Dataset` that reads it without a word to the Hub.
FILES = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".txt": "text"}


@option("data=huggingface")
class HuggingFace(Columns):
    subset: str | None
    size: int | tuple[int, ...] | Literal["auto"]
    channels: Literal["auto", 1, 3]
    text: Names
    length: int | None
    tokenizer: str | None

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        require(self.label or self.text, "data.label", "null", "the name of a column, unless data.text is")
        fits = self.length is None or 1 <= self.length <= LONGEST
        require(fits, "data.length", self.length, f"null, or from 1 to {LONGEST}")
        notes = Notes()
        dataset = self._loaded(notes)
        table, columns = _table(dataset, self.path), self if self.split_by else replace(self, split=self.split or SPLIT)
        if self.text and self.label and purpose.task == "next_token":
            source = self._of_windows(dataset, table, columns, purpose)
        elif self.text:
            source = self._of_text(dataset, table, columns, purpose, notes)
        else:
            source = self._of_tensors(dataset, table, columns, purpose, notes)
        # A pretrained classifier's outputs are in the order of the ClassLabel.
        declared = dataset.features[table.names[table.find(self.labels[0], "data.label")]] if self.label else None
        order = getattr(declared, "names", ()) if purpose.mends_data and not self.classes else ()
        return replace(source, notes=(*notes, *source.notes), order=tuple(order))

    def _loaded(self, notes: Notes) -> Any:
        """All splits in one, with a column that names them."""
        parts = load_parts(self.path, self.subset, "data=huggingface")
        import datasets

        with refusing(f"data.path={self.path}: can't be loaded as a data set"):
            for name, part in list(parts.items()):
                is_classes = isinstance(part.features.get(self.label), datasets.ClassLabel)
                if name not in SPLITS or (is_classes and part.unique(self.label) == [-1]):
                    reason = "has no labels" if name in SPLITS else "is not train, validation or test"
                    (notes.info if name in SPLITS else notes.warn)(f"the split {name} {reason}, so it is left out")
                    del parts[name]
                elif not (self.split or self.split_by):
                    parts[name] = part.add_column(SPLIT, [name] * len(part))
            dataset = datasets.concatenate_datasets(list(parts.values()))
        if self.split_by and len(parts) > 1:
            notes.info(f"data.split_by takes the place of the splits {', '.join(parts)}, whose rows are pooled")
        return dataset

    def _of_tensors(self, dataset: Any, table: Table, columns: Columns, purpose: Purpose, notes: Notes) -> Source:
        """The label's column may hold a list for each sample, such as the labels of its tokens."""
        import datasets

        from simulator.data.tables.encoding import tabulate

        tensors, label = self._tensors(dataset, table, notes), table.names[table.find(self.labels[0], "data.label")]
        is_listed = tensors and not isinstance(dataset.features[label], datasets.Value | datasets.ClassLabel)
        with naming(f"data.path={self.path}", Exception):
            features, inputs = as_features({"x": tensors}) if tensors else ({}, None)
            y = as_labels({"y": {(): _column(dataset.select_columns([label]), label, self.path)}}) if is_listed else {}
        if not is_listed:
            return replace(tabulate(table, columns, features.get("x"), purpose), inputs=inputs)
        everything = arrays.splits_of(features | y)["train"]
        source = tabulate(table, replace(columns, label=None), np.arange(len(dataset)), purpose)
        return replace(with_samples(source, everything), inputs=inputs)

    def _tensors(self, dataset: Any, table: Table, notes: Notes) -> Leaves:
        """The features, if they are columns of pictures or of arrays rather than a table's."""
        import datasets

        ignored = [table.find(name, "data.ignore") for name in self.named("ignore")]
        listed = [table.find(name, "data.features") for name in self.named("features")]
        names = [table.names[column] for column in listed or range(len(table.names)) if column not in ignored]
        large = [name for name in names if not isinstance(dataset.features[name], datasets.Value | datasets.ClassLabel)]
        if not (large := [name for name in large if name not in self.labels]):
            return {}
        names = names if listed else large
        notes.info(f"the features are the column{'s' * (len(names) > 1)} {', '.join(names)} alone")
        columns: Leaves = {}
        for name in names:
            own, is_picture = dataset.select_columns([name]), isinstance(dataset.features[name], datasets.Image)
            columns[name,] = self._pictures(own, name, notes) if is_picture else _column(own, name, self.path)
        is_plain = len(names) == 1 and names[0] != INPUT_IDS and not isinstance(columns[names[0],], list)
        return {(): columns[names[0],]} if is_plain else columns

    def _pictures(self, own: Any, name: str, notes: Notes) -> Features:
        @contextlib.contextmanager
        def picture(row: int) -> Iterator[Any]:
            with refusing(f"{self.path}, row {row + 1}: not a whole picture"):
                yield own[row][name]

        decoding, more = Decoding.choose(self.size, self.channels, len(own), picture)
        notes += more
        return joined(decoding.chunks(len(own), picture))

    def _of_windows(self, dataset: Any, table: Table, columns: Columns, purpose: Purpose) -> Source:
        """Texts of one length, each with the character after it, as LEAF's Shakespeare has them."""
        from simulator.data.tables.encoding import tabulate

        require(self.tokenizer is None, "data.tokenizer", self.tokenizer, "null where data.label is the next character")
        require(isinstance(self.text, str), "data.text", self.text, "one column where data.label is the next character")
        source = tabulate(table, replace(columns, label=None), np.arange(len(dataset)), purpose)
        joined_cells = []
        for key, name in (("data.text", self.text), ("data.label", self.label)):
            column = table.find(str(name), key)
            cells = [cell for chunk in table.chunks([column]) for cell in chunk.columns[0].to_pylist()]
            length = 1 if key == "data.label" else max(len(cells[0]), 1)
            if (row := next((k for k, cell in enumerate(cells) if len(cell) != length), None)) is not None:
                raise table.fault(row + 1, column, f"has {len(cells[row])} characters; task=next_token needs {length}")
            joined_cells.append("".join(cells))
        tokens = tokenized(joined_cells, None, known=purpose.encoding)
        everything = last_only(tokens.ids[0].reshape(len(dataset), -1), tokens.ids[1])
        return replace(
            with_samples(source, everything), task="next_token", outputs=tokens.vocabulary, encoding=tokens.encoding
        )

    def _texts(self, dataset: Any, table: Table) -> list[str]:
        """Those of several columns are joined by line breaks, without the empty ones."""
        parts = []
        for column in (table.find(name, "data.text") for name in self.named("text")):
            parts.append(list(dataset[table.names[column]]))
            if (row := next((k for k, text in enumerate(parts[-1]) if not isinstance(text, str)), None)) is not None:
                raise table.fault(row + 1, column, "is not text")
        return ["\n".join(filter(None, own)) for own in zip(*parts, strict=True)]

    def _of_text(self, dataset: Any, table: Table, columns: Columns, purpose: Purpose, notes: Notes) -> Source:
        from simulator.data.tables.encoding import tabulate

        texts = self._texts(dataset, table)
        if self.label and not purpose.takes_ids and purpose.mends_data:
            names = list(dataset[SPLIT]) if SPLIT in dataset.column_names else ["train"] * len(texts)
            trains = np.array([SPLITS[name] == "train" for name in names])
            x, encoding = as_counts(texts, self.tokenizer, trains, purpose, notes)
            if self.length:
                notes.warn("data.length has no effect, since all of a text's words are counted")
            return replace(tabulate(table, columns, x, purpose), encoding=encoding)
        if self.label:
            if not purpose.takes_ids:
                notes.trained_wrongly("its model took token ids for magnitudes")
            x, encoding, padding = as_rows(texts, self.tokenizer, self.length, purpose, notes)
            return replace(tabulate(table, columns, x, purpose), encoding=encoding, padding=padding)
        tokens = tokenized(texts, self.tokenizer, known=purpose.encoding, notes=notes, ends=purpose.mends_data)
        source = tabulate(table, columns, np.arange(len(texts)), purpose)
        source = with_samples(source, *windows(tokens, self.length or LENGTH))
        return replace(source, task="next_token", outputs=tokens.vocabulary, encoding=tokens.encoding)

    def without_effect(self, run: Any) -> Reasons:
        return super().without_effect(run) | {
            "data.length data.tokenizer": not self.text and "data.text names no column"
        }


def load_parts(name: str, subset: str | None, setting: str) -> dict[str, Any]:
    """A data set's splits, by their names. If it has only one, that is `train`."""
    with needs_extra("huggingface", setting):
        import datasets
    path = Path(name).expanduser().absolute()
    if not path.exists() and (path.suffix.lower() in FILES or name.startswith(("/", ".", "~"))):
        raise ConfigError(f"data.path={name}: no such file or folder")
    if path.is_file() and path.suffix.lower() not in FILES:
        raise ConfigError(f"data.path={name}: a single file's name must end in one of {', '.join(FILES)}")
    with refusing(f"data.path={name}: can't be loaded as a data set"):
        if path.is_file():
            more = {"delimiter": "\t"} if path.suffix.lower() == ".tsv" else {}
            loaded = getattr(datasets.Dataset, f"from_{FILES[path.suffix.lower()]}")(str(path), **more)
        elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(str(path) if path.exists() else name, subset)
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {"train": next(iter(parts.values()))} if len(parts) == 1 else dict(parts)


def _table(dataset: Any, source: str) -> Table:
    import pyarrow as pa

    def batches(columns: list[str]) -> Iterator[Any]:
        for batch in dataset.select_columns(columns).with_format("arrow").iter(BATCH):
            cells = {name: batch[name].combine_chunks() for name in columns}
            for name in columns:
                if classes := getattr(dataset.features[name], "names", None):
                    numbers = np.asarray(cells[name].fill_null(-1))
                    cells[name] = pa.array(np.array([*classes, ""], object)[numbers], pa.string())
            yield pa.record_batch(cells)

    declared = frozenset(name for name, kind in dataset.features.items() if getattr(kind, "names", None))
    return replace(of_arrow(dataset.column_names, batches, source), classes=declared)


def _column(dataset: Any, name: str, source: str) -> Given:
    """Arrays of unequal size come as a list."""
    batches = dataset.with_format("numpy")
    forms = {(each.dtype.kind, each.shape[1:]) for each in (batch[name] for batch in batches.iter(BATCH))}
    if len({shape for _, shape in forms}) > 1 or any(kind == "O" for kind, _ in forms):
        return [np.asarray(row) for batch in batches.iter(BATCH) for row in batch[name]]
    if all(not shape for _, shape in forms):
        return np.concatenate([batch[name] for batch in batches.iter(BATCH)])
    return joined(_rows(dataset, name, source))


def _rows(dataset: Any, name: str, source: str) -> Iterator[np.ndarray]:
    first = None
    for number, batch in enumerate(dataset.with_format("numpy").iter(BATCH)):
        where = f"{source}, column {name}, rows from {number * BATCH + 1}"
        with naming(where):
            x = arrays.features(np.asarray(batch[name]), name)
        if arrays.describe(x) != (first := first or arrays.describe(x)):
            raise ConfigError(f"{where}: holds {arrays.describe(x)}, and those before {first}")
        yield x
