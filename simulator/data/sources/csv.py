"""A CSV, TSV or Parquet file."""

from dataclasses import dataclass
from pathlib import Path

from simulator.data.files.tables.formats import open_table
from simulator.data.samples import Source
from simulator.data.sources.columns import Columns
from simulator.errors import require


@dataclass(frozen=True)
class Csv(Columns):
    def read(self) -> Source:
        from simulator.data.sources.encoding import tabulate

        require(self.label, "data.label", "null", "the name of a column")
        return tabulate(open_table(Path(self.path).expanduser(), str(self.label), "data.label"), self)
