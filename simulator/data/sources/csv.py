"""`data=csv`, and the keys by which any reader of a table names its columns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from simulator.data.files.tables.formats import open_table
from simulator.data.sources.reader import Reader, Source
from simulator.errors import require

Names = tuple[str, ...] | str | None


@dataclass(frozen=True)
class Columns(Reader):
    path: str
    label: str | None
    client: str | None
    features: Names
    ignore: Names
    categorical: Names
    numeric: Names
    group: str | None
    split: str | None
    positive: str | None
    decimal: Literal["auto", "point", "comma"]
    test_fraction: float

    def named(self, key: str) -> tuple[str, ...]:
        names = getattr(self, key) or ()
        return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class Csv(Columns):
    def read(self) -> Source:
        from simulator.data.sources.encoding import tabulate

        require(self.label, "data.label", "null", "the name of a column")
        return tabulate(open_table(Path(self.path).expanduser(), str(self.label), "data.label"), self)
