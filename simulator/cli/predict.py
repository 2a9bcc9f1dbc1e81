"""The command that applies a run's model to a file."""

import json
import sys
from pathlib import Path
from typing import Any

from simulator.cli.commands import latest_checkpoint
from simulator.config.config import Config
from simulator.errors import ConfigError, warn
from simulator.job.prediction import Predictions, predict
from simulator.job.resume import PreviousRun
from simulator.notes import Notes
from simulator.runs.files import as_csv, replace_file


def predictions_of(config: Config, run: Path, rows: Any, client: object) -> Predictions:
    notes = Notes()
    found = predict(config, PreviousRun(run, None, latest_checkpoint(run), []), rows, client, notes)
    for line in notes:
        warn(line)
    return found


def predict_file(config: Config, run: Path, file: Path, client: str | None, out: Path | None) -> None:
    """A CSV table with a row for each sample, in the file's order."""
    if out and out.exists():
        raise ConfigError(f"{out}: exists, and is never overwritten. Name another file with --out")
    found = predictions_of(config, run, file, client)
    columns: dict[str, list[Any]] = {"file": found.names} if found.names else {}
    columns["prediction"] = [json.dumps(each) if isinstance(each, list) else each for each in found.values.tolist()]
    if found.probabilities is not None:
        for label, chances in zip(found.classes, found.probabilities.T, strict=True):
            columns[f"probability of {label}"] = [float(f"{chance:.6g}") for chance in chances]
    text = as_csv([columns, *zip(*columns.values(), strict=True)])
    if out:
        replace_file(out, text)
    else:
        sys.stdout.write(text)
