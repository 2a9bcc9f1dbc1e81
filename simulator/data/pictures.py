"""Finding and opening picture files."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from simulator.errors import ConfigError, one_line

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
# Pillow can also hand a file to other programs, such as Ghostscript.
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
MOST_PIXELS, DEEPEST = 150_000_000, 16


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_under(root: Path) -> list[Path]:
    """Every file below a folder, in order, less those that a system has left there."""
    if not root.is_dir():
        raise ConfigError(f"{root}: {'is a file, not a' if root.exists() else 'no such'} folder")

    def refuse(error: OSError) -> None:
        raise ConfigError(f"{error.filename}: can't be read: {error.strerror}")

    found = []
    for folder, below, names in os.walk(root, onerror=refuse, followlinks=True):
        if len(Path(folder).relative_to(root).parts) > DEEPEST:
            raise ConfigError(f"{folder}: lies over {DEEPEST} folders deep. Does a link lead back to its own folder?")
        below[:] = filter(_is_users, below)
        found += [Path(folder, name) for name in filter(_is_users, names)]
    return sorted(found)


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")


@contextlib.contextmanager
def opened(path: Path | str) -> Iterator["Image"]:
    """The picture, of which only the header has been read. Any failure in the block names the file."""
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            picture = Image.open(path, formats=FORMATS)
        with picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise ConfigError(f"{path}: has {picture.width}x{picture.height} pixels; the limit is {MOST_PIXELS:,}")
            yield picture
    except ConfigError:
        raise
    except Exception as error:  # A damaged picture can raise nearly anything.
        raise ConfigError(f"{path}: not a whole picture ({one_line(error)})") from None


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
