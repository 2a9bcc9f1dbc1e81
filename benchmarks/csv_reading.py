"""CPU seconds to read a clean CSV into samples, beside pyarrow.csv.read_csv. Both run on one thread.

python benchmarks/csv_reading.py [--rows 1000000] [--columns 50] [--kind floats|whole|mixed] [--repeats 3]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from simulator.cli.main import configure

ROWS_A_BATCH = 100_000


def write(path: Path, rows: int, columns: int, kind: str) -> None:
    """`mixed` has floats with gaps, whole numbers and, in a tenth of its columns, quoted categories."""
    rng = np.random.default_rng(0)

    def column(number: int, count: int) -> pa.Array:
        if kind == "mixed" and number % 10 == 0:
            return pa.array(["north", "south", "east, far", "west"]).take(rng.integers(4, size=count))
        if kind == "whole" or (kind == "mixed" and number % 2):
            return pa.array(rng.integers(1000, size=count))
        gaps = rng.random(count) < 0.02 if kind == "mixed" else None
        return pa.array(rng.normal(size=count).round(6), mask=gaps)

    with path.open("wb") as file:
        for start in range(0, rows, ROWS_A_BATCH):
            count = min(ROWS_A_BATCH, rows - start)
            cells = {f"x{number}": column(number, count) for number in range(columns - 1)}
            table = pa.table(cells | {"y": rng.integers(2, size=count)})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not start))


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--kind", choices=["floats", "whole", "mixed"], default="floats")
    parser.add_argument("--repeats", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "table.csv"), asked.rows, asked.columns, asked.kind)
        reader = configure(["data=csv", f"data.path={path}", "data.label=y"])["job"].data
        options = pyarrow.csv.ReadOptions(use_threads=False)
        pairs = [
            (seconds(lambda: pyarrow.csv.read_csv(path, options)), seconds(reader.read)) for _ in range(asked.repeats)
        ]
        arrow, ours = np.median(pairs, 0)
        size = path.stat().st_size / 1e6
    print(f"{asked.kind}, {size:.0f} MB: pyarrow.csv {arrow:.2f} s, fedstack {ours:.2f} s, ratio {ours / arrow:.2f}")


if __name__ == "__main__":
    main()
