"""The keys by which any reader of a table names its columns."""

from dataclasses import dataclass
from typing import Literal

from simulator.data.files.tables.table import Decimal, Table
from simulator.data.sources.reader import Reader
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
    split_by: str | None
    positive: str | None
    decimal: Literal["auto", "point", "comma"]
    test_fraction: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_by is not None:
            require(self.split is None, "data.split", self.split, "null with data.split_by, which makes the splits")
            require(self.test_fraction or self.val_fraction, "data.test_fraction", 0, "above 0 with data.split_by")

    def decimal_of(self, table: Table) -> Decimal | None:
        """The decimal mark, if the format or the user has fixed it."""
        return table.decimal or (None if self.decimal == "auto" else self.decimal)

    def named(self, key: str) -> tuple[str, ...]:
        names = getattr(self, key) or ()
        return (names,) if isinstance(names, str) else names
