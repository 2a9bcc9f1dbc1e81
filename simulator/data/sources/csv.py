"""A CSV, TSV or Parquet file, or a folder with one for each client."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from simulator.choices import option
from simulator.data.files.folders import files_under, left_out
from simulator.data.reader import NEW_RUN, SPLITS, Purpose
from simulator.data.samples import Source
from simulator.data.tables.columns import Columns
from simulator.data.tables.formats import open_table, stacked
from simulator.errors import ConfigError, require
from simulator.notes import Notes, some

# The second kind may be a README, and counts only where there is none of the first.
SUFFIXES = ({".csv", ".tsv", ".parquet"}, {".txt", ".dat", ".data"})
FILE, SPLIT = "(file)", "(split)"
SPLIT_NAME = re.compile(rf"(?i)(?:^|/)({'|'.join(SPLITS)})(?:[/_.-]|$)|[_.-]({'|'.join(SPLITS)})$")


@option("data=csv")
class Csv(Columns):
    header: Literal["auto"] | bool

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        from simulator.data.tables.encoding import tabulate

        require(self.label, "data.label", "null", "the name of a column")
        if not (root := Path(self.path).expanduser()).is_dir():
            return tabulate(open_table(root, self.labels[0], "data.label", self.header), self, purpose=purpose)
        files, others = _tables_in(root)
        if not files:
            raise ConfigError(f"{root}: holds no .csv, .tsv or .parquet file")
        clients, splits = _named(root, files)
        added, columns, notes = {}, self, Notes(left_out(others, "tables"))
        if self.client is None and any(clients):
            _check_apart(files, clients, splits)
            added[FILE], columns = clients, replace(columns, client=FILE)
        if all(splits) and self.split is None and self.split_by is None:
            added[SPLIT], columns = splits, replace(columns, split=SPLIT)
        tables = [open_table(file, self.labels[0], "data.label", self.header) for file in files]
        source = tabulate(stacked(tables, added, str(root)), columns, purpose=purpose)
        if FILE in added:
            found = {client for samples in source.splits.values() for client in np.unique(np.asarray(samples.client))}
            if len(found) < len(set(clients)):
                empty = [table.source for table in tables if next(table.chunks([0]), None) is None]
                if not empty:
                    cause = "two files' names are the same number, or one has no labelled row"
                    raise ConfigError(f"{root}: {cause}. Rename or remove one")
                notes.warn(f"there is no row in {some(empty)}")
        return replace(source, notes=(*notes, *source.notes))


def _tables_in(root: Path) -> tuple[list[Path], list[Path]]:
    """The tables below a folder, and the other files."""
    everything = files_under(root)
    kind = next((kind for kind in SUFFIXES if any(file.suffix.lower() in kind for file in everything)), set())
    return (
        [file for file in everything if file.suffix.lower() in kind],
        [file for file in everything if file.suffix.lower() not in kind],
    )


def _named(root: Path, files: list[Path]) -> tuple[list[str], list[str]]:
    """The client and the split that each file's path names, or "". Splits count only if all name one."""
    paths = (file.relative_to(root).with_suffix("").as_posix() for file in files)
    names = [unicodedata.normalize("NFC", path.encode(errors="backslashreplace").decode()) for path in paths]
    matches = [match for name in names if (match := SPLIT_NAME.search(name))]
    if len(matches) < len(names):
        return names, [""] * len(names)
    clients = [f"{each.string[: each.start()]}/{each.string[each.end() :]}".strip("/") for each in matches]
    splits = [SPLITS[(each[1] or each[2]).lower()] for each in matches]
    return (clients if len(set(clients)) > 1 else [""] * len(names)), splits


def _check_apart(files: list[Path], clients: list[str], splits: list[str]) -> None:
    seen: dict[tuple[str, str], Path] = {}
    for file, client, split in zip(files, clients, splits, strict=True):
        if not client:
            raise ConfigError(f"{file}: its name gives no client, as those of the other files do")
        if (other := seen.setdefault((client, split), file)) != file:
            raise ConfigError(f"{file}: {other} is also for the client {client}. Remove or rename one")
