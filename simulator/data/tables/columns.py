"""The keys by which any reader of a table names its columns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from simulator.choices import Count, Fraction
from simulator.data.files.decoding import plain_name
from simulator.data.reader import Names, OwnData
from simulator.data.tables.table import Decimal, Table
from simulator.errors import require
from simulator.notes import typed


@dataclass(frozen=True)
class Columns(OwnData):
    path: str
    label: Names
    client: str | None
    features: Names
    ignore: Names
    categorical: Names
    numeric: Names
    categories: dict[str, Any] | None
    scaling: dict[str, Any] | None
    group: str | None
    split: str | None
    split_by: str | None
    positive: str | None
    decimal: Literal["auto", "point", "comma"]
    test_fraction: Fraction
    ids: Names = field(default=None, kw_only=True)
    window: Count | None = field(default=None, kw_only=True)
    horizon: Count = field(default=1, kw_only=True)

    has_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, values in (self.categories or {}).items():
            is_list = isinstance(values, list) and 0 < len(values) == len(set(map(str, values)))
            require(is_list, f"data.categories.{name}", values, "a list of different values, as in [red,green]")
        for name, pair in (self.scaling or {}).items():
            is_pair = isinstance(pair, list) and [type(each) in (int, float) for each in pair] == [True, True]
            is_sound = is_pair and abs(pair[0]) < 1e38 and 1e-38 < pair[1] < 1e38
            require(is_sound, f"data.scaling.{name}", pair, "a mean and a standard deviation above 0, as in [50,10]")
        require(
            self.normalize is True or not self.scaling,
            "data.normalize",
            str(self.normalize).lower(),
            "true with data.scaling",
        )
        require(self.window or self.horizon in (1, None), "data.horizon", self.horizon, "given with data.window")
        require(self.split_by or not self.window, "data.window", self.window, "given with data.split_by, the times")
        if self.split_by is not None:
            require(self.split is None, "data.split", self.split, "null with data.split_by, which makes the splits")
            require(self.test_fraction or self.val_fraction, "data.test_fraction", 0, "above 0 with data.split_by")

    @property
    def labels(self) -> tuple[str, ...]:
        return self.named("label")

    def decimal_of(self, table: Table) -> Decimal | None:
        """The decimal mark, if the format or the user has fixed it."""
        return table.decimal or (None if self.decimal == "auto" else self.decimal)

    def names_as_feature(self, column: str) -> bool:
        return any(
            self.lists(key, column) for key in ("features", "numeric", "categorical", "categories", "scaling", "ids")
        )

    def given(self, key: str, column: str) -> Any:
        """What `data.categories` or `data.scaling` has for a column, or None."""
        entries = (getattr(self, key) or {}).items()
        return next((value for name, value in entries if plain_name(str(name)) == plain_name(column)), None)

    @staticmethod
    def naming(key: str, column: str) -> str:
        return typed(f"data.{key}", column)
