"""Rows, texts, pictures or arrays without labels, as the features that a trained model takes."""

import contextlib
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from simulator.data import channels
from simulator.data.files.cache import joined
from simulator.data.files.decoding import read_text
from simulator.data.files.folders import files_under
from simulator.data.files.pictures import Decoding, is_picture, opened
from simulator.data.lazy import Features
from simulator.data.reader import Reader
from simulator.data.samples import Purpose
from simulator.data.sources import arrays
from simulator.data.sources.items import as_array
from simulator.data.sources.text_rows import encode_texts
from simulator.data.tables.columns import Columns
from simulator.data.tables.table import column_of, of_arrow
from simulator.errors import ConfigError, refusing
from simulator.notes import Notes, some

MOST_TEXT_BYTES = 2**30


class Raw(NamedTuple):
    x: Features
    files: list[str] | None = None
    """Each sample's, if it has its own."""
    last: np.ndarray | None = None
    """The place of each text's last token."""


def features_of(rows: Any, reader: Reader, encoding: dict[str, Any], sample: dict[str, Any], notes: Notes) -> Raw:
    """`rows` are a file or a folder, or objects. `encoding` and `sample` are those of the model's `Description`."""
    if "inputs" in encoding:
        raise ConfigError(
            "the model takes several tensors a sample, or samples of unequal size. Call the module itself"
        )
    shape, is_text = tuple(sample["shape"]), bool(encoding.keys() & {"characters", "words", "tokens"})
    if isinstance(rows, str):
        rows = [rows] if is_text else Path(rows).expanduser()
    if isinstance(rows, Path) and not rows.exists():
        raise ConfigError(f"{rows}: no such file")
    if "features" in encoding and isinstance(reader, Columns):
        return Raw(_of_table(rows, reader, encoding, notes))
    if is_text:
        x, last = encode_texts(reader, _texts(rows, getattr(reader, "text", None)), encoding, shape)
        return Raw(x, last=last)
    if isinstance(rows, Path) and (rows.is_dir() or is_picture(rows)):
        rows = [file for file in files_under(rows) if is_picture(file)] if rows.is_dir() else [rows]
    if isinstance(rows, list | tuple) and not rows:
        raise ConfigError("there is no sample to predict for")
    if isinstance(rows, list | tuple) and (isinstance(rows[0], str | Path) or hasattr(rows[0], "getbands")):
        files = list(map(str, rows)) if isinstance(rows[0], str | Path) else None
        return Raw(_of_pictures(list(rows), shape, sample["dtype"]), files)
    return Raw(_of_array(_loaded(rows) if isinstance(rows, Path) else rows, shape, sample["dtype"]))


def _of_table(rows: Any, reader: Columns, encoding: dict[str, Any], notes: Notes) -> Features:
    from simulator.data.tables.encoding import ROLES, tabulate
    from simulator.data.tables.formats import open_table

    names = list(dict.fromkeys(map(column_of, encoding["features"])))
    if isinstance(rows, Path):
        table = open_table(rows, names[0], "the model's column", getattr(reader, "header", "auto"))
    else:
        cells = _cells(rows, names)
        table = of_arrow(cells.column_names, lambda chosen: cells.select(chosen).to_batches(), "the rows")
    unset: dict[str, Any] = dict.fromkeys(
        [*ROLES, "categorical", "categories", "numeric", "scaling", "merge", "distinct", "window"]
    )
    source = tabulate(table, replace(reader, **unset, horizon=1), purpose=Purpose(encoding=encoding))
    notes.extend(note for note in source.notes if note.startswith("column"))
    x = cast(Features, source.splits["train"].x)
    if reader.window and len(x) != reader.window:
        raise ConfigError(f"the model forecasts from {reader.window} rows of one series, oldest first, not {len(x):,}")
    return np.asarray(x)[None] if reader.window else x


def _cells(rows: Any, names: list[str]) -> Any:
    """An Arrow table. Rows without names have the model's columns, in their order."""
    import pandas as pd
    import pyarrow as pa

    rows = rows.to_dict() if isinstance(rows, pd.Series) and not isinstance(rows.index, pd.RangeIndex) else rows
    with refusing("the rows are no table", TypeError, ValueError):
        is_one_row = isinstance(rows, Mapping) and not any(map(np.ndim, rows.values()))
        frame = pd.DataFrame([rows] if is_one_row else rows)
    if isinstance(frame.columns, pd.RangeIndex):
        if frame.shape[1] != len(names):
            raise ConfigError(f"the rows have {frame.shape[1]} cells, and the model takes {len(names)}: {some(names)}")
        frame.columns = names
    return pa.Table.from_pandas(frame.convert_dtypes().astype("string").rename(columns=str), preserve_index=False)


def _texts(rows: Any, columns: str | tuple[str, ...] | None) -> list[str]:
    """A file's lines, or a table's `columns`, joined as in training."""
    from simulator.data.tables.formats import open_table

    if isinstance(rows, Path) and columns and rows.suffix.lower() in (".csv", ".tsv", ".parquet"):
        names = [columns] if isinstance(columns, str) else columns
        table = open_table(rows, names[0], "data.text")
        chunks = table.chunks([table.find(name, "data.text") for name in names])
        cells = (row for chunk in chunks for row in zip(*(own.to_pylist() for own in chunk.columns), strict=True))
        rows = ["\n".join(filter(None, row)) for row in cells]
    elif isinstance(rows, Path):
        rows = read_text(rows, MOST_TEXT_BYTES).removesuffix("\n").split("\n")
    texts = list(rows)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError("the model takes texts: give a list of them, or a file with one on each line")
    return texts


def _of_pictures(pictures: list[Any], shape: tuple[int, ...], dtype: str) -> Features:
    """Files or Pillow's pictures, stretched to the model's size."""
    is_last = channels.are_last(np.empty((0, *shape)))
    sides = (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if is_last else shape
    if dtype != "uint8" or len(sides) != 3 or sides[0] not in (1, 3):
        raise ConfigError(
            f"the model was trained on {dtype} arrays of shape {shape}, and how those were made from pictures is "
            "not known. Give such arrays"
        )

    def open_one(number: int) -> Any:
        picture = pictures[number]
        return opened(picture) if isinstance(picture, str | Path) else contextlib.nullcontext(picture)

    chunks = Decoding(*sides).chunks(len(pictures), open_one)
    return joined(np.ascontiguousarray(np.moveaxis(x, 1, 3) if is_last else x).reshape(-1, *shape) for x in chunks)


def _loaded(path: Path) -> np.ndarray:
    try:
        found = np.load(path)
        return np.asarray(found if isinstance(found, np.ndarray) else found["x"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise ConfigError(
            f"{path}: the model takes arrays, so give a whole .npy file, or an .npz file with x"
        ) from None


def _of_array(rows: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    with refusing("the samples are no array", ValueError):
        x = arrays.features(as_array(rows), "x")
    if x.shape[1:] != shape and channels.are_last(x):
        x = np.asarray(channels.moved_first(x))
    if not len(x) or [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise ConfigError(f"the samples have shape {x.shape}, and the model takes (N, {', '.join(map(str, shape))})")
    are_pixels = x.dtype.kind != "f" and x.min() >= 0 and x.max() <= 255
    if len(shape) > 1 and (not are_pixels if dtype == "uint8" else x.dtype == np.uint8):
        raise ConfigError(
            f"the samples are {x.dtype}, and the model was trained on {dtype}, which may have another range"
        )
    return x.reshape(-1, *shape)
