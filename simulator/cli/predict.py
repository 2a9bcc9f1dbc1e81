"""The commands that apply a run's model to the user's files. They need the run folder, and not the training data."""

import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simulator.choices import import_from
from simulator.cli.commands import latest_checkpoint
from simulator.config.config import Config
from simulator.data.files.folders import files_under
from simulator.data.files.pictures import converted, is_picture, opened
from simulator.data.sources.scenes import SceneReader
from simulator.errors import ConfigError, warn
from simulator.job.compatibility import check_command
from simulator.job.prediction import Predictions, predict
from simulator.job.resume import PreviousRun, continued_identity
from simulator.models import building
from simulator.notes import Notes, counted
from simulator.runs.checkpointer import model_tensors
from simulator.runs.files import as_csv, replace_file, writing
from simulator.runs.progress import say
from simulator.runtime.devices import Devices
from simulator.tasks.text.detection import TextDetection


def predictions_of(config: Config, run: Path, rows: Any, client: object) -> Predictions:
    notes = Notes()
    found = predict(config, PreviousRun(run, None, latest_checkpoint(run), []), rows, client, notes)
    for line in notes:
        warn(line)
    return found


def predict_prompt(config: Config, run: Path, prompt: str, client: str | None) -> None:
    say(str(predictions_of(config, run, [prompt], client).values[0]))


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


def detect(config: Config, run: Path, paths: list[Path], out: Path | None) -> None:
    """Write res_NAME.txt and res_NAME.png for each picture. A folder stands for the pictures in it."""
    from PIL import ImageDraw, ImageOps

    checkpoint, task, reader = latest_checkpoint(run), config.task, config.data
    if not isinstance(task, TextDetection) or not isinstance(reader, SceneReader):
        raise ConfigError(f"{run}: was trained for {task.name}, not for text detection")
    check_command("detect", config, run)
    pictures = _pictures(paths)
    folders = (run / (f"detections_{number}" if number > 1 else "detections") for number in itertools.count(1))
    out = out or next(folder for folder in folders if not folder.exists())
    results = [[out / f"res_{picture.stem}.{suffix}" for suffix in ("txt", "png")] for picture in pictures]
    if taken := next(filter(Path.exists, itertools.chain(*results)), None):
        raise ConfigError(f"{taken}: exists, and is never overwritten. Name another folder with --out")

    import_from(config.code_dir, config.live)
    continued_identity(config, PreviousRun(run, None, checkpoint, []), notes := Notes())
    device = Devices.find(config.device, config.device_list, notes).claim(0)
    for line in notes:
        say(line)
    module = building.build(config.model, tuple(checkpoint.manifest["data"]["sample shape"]), 1, config.seed)
    building.load_checkpoint(module, model_tensors(checkpoint), f"checkpoint {checkpoint.path}")
    module.to(device).eval()
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    for path, (listing, drawing) in zip(pictures, results, strict=True):
        with opened(path) as stored:
            picture = converted(ImageOps.exif_transpose(stored), "RGB")
        frame = reader.frame(*picture.size)
        with torch.no_grad():
            output = module(torch.from_numpy(frame.pixels(picture)).to(device)[None] / 255)
        boxes = task.detect(output[0], frame.size, frame.own)
        boxes = boxes[np.lexsort(boxes.T[:2])].tolist()
        for box in boxes:
            for colour, thickness in (("black", 2), ("lime", 1)):
                ImageDraw.Draw(picture).rectangle(box, outline=colour, width=thickness * max(min(frame.own) // 300, 1))
        replace_file(listing, "".join(",".join(map(str, box)) + "\r\n" for box in boxes).encode())
        with writing(drawing):
            picture.save(drawing)
        say(f"{path}: {counted(len(boxes), 'line')} of text")
    say(f"results are in {out}")


def _pictures(paths: list[Path]) -> list[Path]:
    """All are decoded once, so that a bad one is found before anything is written."""
    pictures: list[Path] = []
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path}: no such file")
        if not (found := list(filter(is_picture, files_under(path))) if path.is_dir() else [path]):
            raise ConfigError(f"{path}: holds no picture")
        pictures += found
    pictures = list(dict.fromkeys(pictures))
    name, count = Counter(picture.stem for picture in pictures).most_common(1)[0]
    if count > 1:
        same = [str(picture) for picture in pictures if picture.stem == name]
        raise ConfigError(f"{same[0]} and {same[1]}: would both be written as res_{name}.txt")
    for path in pictures:
        with opened(path) as picture:
            converted(picture, "RGB")
    return pictures
