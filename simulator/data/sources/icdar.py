"""The ICDAR Robust Reading sets of 2013 (Karatzas et al., focused scene text) and 2015 (incidental scene text)."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from simulator.choices import Fraction, Range, option
from simulator.data.files.decoding import read_text
from simulator.data.files.folders import files_under
from simulator.data.files.pictures import is_picture, opened
from simulator.data.lazy import Lazy
from simulator.data.reader import NEW_RUN, Purpose, split_named_in
from simulator.data.samples import Samples, Source
from simulator.data.sources import scenes
from simulator.data.sources.scenes import Frame, SceneReader
from simulator.errors import ConfigError, require

MOST_BYTES, MOST_BOXES = 2**22, 2000
NUMBER = re.compile(r"\s*(-?\d+(?:\.\d*)?)(?:\s*,|\s+|$)", re.ASCII)


@option("data=icdar")
class Icdar(SceneReader):
    path: str
    test_fraction: Fraction
    short_side: Annotated[int, Range(32)]
    long_side: int

    def __post_init__(self) -> None:
        super().__post_init__()
        expectation = f"from data.short_side={self.short_side} to 8192"
        require(self.short_side <= self.long_side <= 8192, "data.long_side", self.long_side, expectation)

    def frame(self, width: int, height: int) -> Frame:
        scale = min(self.short_side / min(width, height), self.long_side / max(width, height))
        side = scenes.rounded_up(self.long_side)
        return Frame((width, height), (max(round(width * scale), 1), max(round(height * scale), 1)), (side, side))

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        pairs = _pairs(Path(self.path).expanduser())
        frames, boxes, digest = [], [], hashlib.sha256()
        for _, picture, truth in pairs:
            with opened(picture) as header:
                frames.append(self.frame(*header.size))
                digest.update(picture.read_bytes())
            boxes.append(read_boxes(truth, *frames[-1].own))
        store = _Pictures([str(picture.absolute()) for _, picture, _ in pairs], frames, digest.hexdigest())
        x, y = Lazy(store, np.arange(len(pairs))), np.zeros(len(pairs), np.int64)
        everything, names = Samples(x, y, target=scenes.targets(frames, boxes)), np.array([pair[0] for pair in pairs])
        splits = {str(name): everything[names == name] for name in np.unique(names)}
        return Source(splits, test_fraction=self.test_fraction, task=self.task)


@dataclass(frozen=True)
class _Pictures:
    paths: list[str]
    frames: list[Frame]
    digest: str

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.frames[0].canvas[::-1])

    def load(self, numbers: np.ndarray) -> np.ndarray:
        canvases = np.empty((len(numbers), *self.shape), self.dtype)
        for canvas, number in zip(canvases, numbers, strict=True):
            with opened(self.paths[number]) as picture:
                canvas[:] = self.frames[number].pixels(picture)
        return canvases


def _pairs(root: Path) -> list[tuple[str, Path, Path]]:
    """Each picture's split, the picture, and its gt_NAME.txt."""
    pictures: dict[tuple[str, str], Path] = {}
    truths: dict[tuple[str, str], Path] = {}
    for file in files_under(root):
        name, split = file.stem.lower(), split_named_in(file.relative_to(root).parent) or "train"
        is_truth = file.suffix.lower() == ".txt" and name.startswith("gt_")
        if is_truth or is_picture(file):
            known = (truths if is_truth else pictures).setdefault((split, name[3:] if is_truth else name), file)
            if known != file:
                raise ConfigError(f"{known} and {file}: have the same name in the {split} split")
    if not pictures:
        raise ConfigError(
            f"data.path={root}: holds no picture. Unpack the archives of images and of ground truth there"
        )
    for key in sorted(pictures.keys() ^ truths.keys()):
        if key in pictures:
            raise ConfigError(f"{pictures[key]}: there is no gt_{pictures[key].stem}.txt in the {key[0]} split")
        raise ConfigError(f"{truths[key]}: there is no picture {truths[key].stem[3:]} in the {key[0]} split")
    return [(key[0], pictures[key], truths[key]) for key in sorted(pictures)]


def read_boxes(path: Path, width: int, height: int) -> np.ndarray:
    """Half-open boxes [G, 5] and their kinds. A quadrilateral gives the rectangle around it."""
    boxes: list[list[float]] = []
    counts = set()
    for number, line in enumerate(read_text(path, MOST_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        values: list[float] = []
        text = line
        while len(values) < 8 and (match := NUMBER.match(text)):
            values.append(float(match[1]))
            text = text[match.end() :]
        counts.add(len(values))
        fault, xs, ys = None, values[::2], values[1::2]
        if len(values) not in (4, 8) or len(counts) > 1:
            expected = "4 or 8" if len(counts) == 1 else (counts - {len(values)}).pop()
            fault = f"has {len(values)} numbers before its text, not {expected}"
        elif len(values) == 4 and not re.fullmatch(r'(".*"|[^",]*)', text.strip()):
            fault = "must have one text after its 4 numbers, in double quotes"
        elif len(values) == 4 and (xs[0] > xs[1] or ys[0] > ys[1]):
            fault = "must give left, top, right and bottom, in that order"
        elif min(xs) >= width or min(ys) >= height or max(xs) < 0 or max(ys) < 0 or max(map(abs, values)) > 2**20:
            fault = f"lies outside its picture of {width}x{height} pixels"
        elif len(boxes) == MOST_BOXES:
            fault = f"is past the limit of {MOST_BOXES:,} boxes a picture"
        if fault:
            raise ConfigError(f"{path}, line {number}: {fault}: {line.strip()[:80]!r}")
        kind = scenes.IGNORED if text.strip().strip('"') == "###" else scenes.TEXT
        boxes.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1, kind])
    return np.array(boxes).reshape(-1, 5)
