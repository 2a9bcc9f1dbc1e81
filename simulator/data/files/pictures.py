"""Opening and decoding pictures."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simulator.errors import ConfigError, refusing, require

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
# Pillow can also hand a file to other programs, such as Ghostscript.
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
MOST_PIXELS, LARGEST_KEPT, USUAL_SIDE = 150_000_000, 512, 64
ORIENTATION = 0x0112


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def opened(path: Path | str) -> Iterator["Image"]:
    """The picture, of which only the header has been read. Any failure in the block names the file."""
    from PIL import Image

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have a limit of our own.
    with refusing(f"{path}: not a whole picture"), Image.open(path, formats=FORMATS) as picture:
        if picture.width * picture.height > MOST_PIXELS:
            raise ConfigError(f"{path}: has {picture.width}x{picture.height} pixels; the limit is {MOST_PIXELS:,}")
        yield picture


def converted(picture: "Image", mode: str) -> "Image":
    """In `mode`, which is RGB or L. 16-bit grey keeps its high byte, and what is transparent becomes white."""
    from PIL import Image

    if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        if picture.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels are floats or have 32 bits, so they have no fixed range")
        picture = Image.fromarray((values >> 8).astype(np.uint8))
    elif picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert(mode)


Opener = Callable[[int], AbstractContextManager["Image"]]


class Decoding(NamedTuple):
    """How pictures of any size and mode become samples of one shape: upright, and stretched rather than cropped."""

    channels: int
    height: int
    width: int

    @classmethod
    def choose(cls, size: Any, channels: Any, count: int, open_one: Opener) -> tuple["Decoding", list[str]]:
        """From the settings `data.size` and `data.channels`, and from the pictures where they are `auto`."""
        sizes, grey, notes = set(), True, []
        for number in range(count if "auto" in (size, channels) else 0):
            with open_one(number) as picture:
                # Reading a PNG's orientation would decode it.
                turned = "exif" in picture.info and picture.getexif().get(ORIENTATION) in (5, 6, 7, 8)
                sizes.add(picture.size if turned else picture.size[::-1])
                grey &= picture.getbands()[0] in "1LI"
        if size == "auto" and (len(sizes) > 1 or max(size := sizes.pop()) > LARGEST_KEPT):
            size = USUAL_SIDE
            notes = [f"the pictures are large or differ in size, so all become {size}x{size}; see data.size"]
        sides = (size, size) if isinstance(size, int) else size
        require(
            len(sides) == 2 and 1 <= min(sides) <= max(sides) <= 4096, "data.size", size, "1 to 4096, or [height,width]"
        )
        return cls((1 if grey else 3) if channels == "auto" else channels, *sides), notes

    def chunks(self, count: int, open_one: Opener) -> Iterator[np.ndarray]:
        from PIL import Image, ImageOps

        def pixels(number: int) -> np.ndarray:
            with open_one(number) as picture:
                plain = converted(ImageOps.exif_transpose(picture), "L" if self.channels == 1 else "RGB")
                resized = plain.resize((self.width, self.height), Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)

        size = 2**25 // math.prod(self) + 1
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            for start in range(0, count, size):
                yield np.stack(list(threads.map(pixels, range(start, min(start + size, count)))))
