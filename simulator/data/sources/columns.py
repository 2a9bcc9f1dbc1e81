"""The keys by which any reader of a table names its columns."""

from dataclasses import dataclass
from typing import Literal

from simulator.data.sources.reader import Reader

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
