"""Made-up words on varied backgrounds, for text detection without a download."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from simulator.choices import Count, Fraction, option
from simulator.data.samples import NEW_RUN, Purpose, Samples, Source
from simulator.data.sources import scenes
from simulator.data.sources.scenes import Frame, SceneReader
from simulator.errors import require
from simulator.randomness import generator

if TYPE_CHECKING:
    from PIL.Image import Image

BACKGROUNDS = ("clouds", "gradient", "shapes", "stripes")
FONT_SIZES, MOST_WORDS, LONGEST_SIDE = (14, 44), 4, 1000
# The least difference in brightness between a word and what is behind it.
CONTRAST = 70
MOST_BYTES = 2**34


@option("data=rendered_text")
class RenderedText(SceneReader):
    scenes: Count
    height: int
    width: int
    test_fraction: Fraction

    is_generated = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("height", "width"):
            side = getattr(self, key)
            require(64 <= side <= 2048 and side % 16 == 0, f"data.{key}", side, "a multiple of 16 from 64 to 2048")
        most = MOST_BYTES // (3 * self.height * self.width)
        require(self.scenes <= most, "data.scenes", self.scenes, f"at most {most:,}, which fill 16 GB at this size")

    def frame(self, width: int, height: int) -> Frame:
        scale = min(1, max(LONGEST_SIDE, self.width, self.height) / max(width, height))
        wide, high = (max(round(side * scale), 1) for side in (width, height))
        return Frame((width, height), (wide, high), (scenes.rounded_up(wide), scenes.rounded_up(high)))

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        """A scene's label, by which a partition can skew the clients, is its kind of background."""
        x, boxes = np.empty((self.scenes, 3, self.height, self.width), np.uint8), []
        for number, pixels in enumerate(x):
            picture, own = self.scene(number)
            pixels[:] = np.asarray(picture).transpose(2, 0, 1)
            boxes.append(own)
        target = scenes.targets([self.frame(self.width, self.height)] * self.scenes, boxes)
        samples = Samples(x, np.resize(BACKGROUNDS, self.scenes), target=target)
        return Source({"train": samples}, test_fraction=self.test_fraction, task=self.task)

    def scene(self, number: int) -> tuple["Image", np.ndarray]:
        """The picture, and the boxes [G, 5] of its words. Some have none."""
        rng = generator(self.seed, "scene", number)
        picture = _background(BACKGROUNDS[number % len(BACKGROUNDS)], self.width, self.height, rng)
        boxes: list[tuple[int, ...]] = []
        for _ in range(2 * rng.integers(MOST_WORDS + 1) + 1):
            ink = _word(rng)
            if len(boxes) == MOST_WORDS or not (36 <= ink.width <= self.width and ink.height <= self.height):
                continue
            left, top = (int(rng.integers(room + 1)) for room in (self.width - ink.width, self.height - ink.height))
            box = left, top, left + ink.width, top + ink.height
            if not any(_touch(box, other) for other in boxes):
                picture.paste(_contrasting(np.asarray(picture.crop(box)).mean(), rng), box, ink)
                boxes.append((*box, scenes.TEXT))
        return picture, np.array(boxes).reshape(-1, 5)


def _touch(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return all(one[k] < other[k + 2] + gap and other[k] < one[k + 2] + gap for k, gap in enumerate((8, 4)))


def _background(kind: str, width: int, height: int, rng: np.random.Generator) -> "Image":
    from PIL import Image, ImageDraw

    base = rng.integers(256, size=3)

    def shades(spread: int, *shape: int) -> np.ndarray:
        return (base + rng.integers(-spread, spread + 1, (*shape, 3))).clip(0, 255).astype(np.uint8)

    coarse = {"clouds": (height // 12, width // 12), "stripes": (1, int(rng.integers(6, 40)))}.get(kind, (2, 2))
    smooth = Image.Resampling.NEAREST if kind == "stripes" else Image.Resampling.BICUBIC
    picture = Image.fromarray(shades(50, *coarse[:: rng.choice([-1, 1]) if kind == "stripes" else 1]))
    picture = picture.resize((width, height), smooth)
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.integers(4, 10) if kind == "shapes" else rng.integers(3)):
        corners = np.sort(rng.integers([width, height], size=(2, 2)), 0).ravel().tolist()
        colour, thickness, shape = tuple(shades(110).tolist()), int(rng.integers(1, 4)), rng.integers(3)
        if shape == 2:
            pen.line(corners, colour, thickness)
        else:
            (pen.ellipse if shape else pen.rectangle)(corners, tuple(shades(40).tolist()), colour, thickness)
    grain = rng.integers(-(most := rng.integers(12)), most + 1, (height, width, 1), np.int16)
    return Image.fromarray((np.asarray(picture) + grain).clip(0, 255).astype(np.uint8))


def _word(rng: np.random.Generator) -> "Image":
    """A word's ink, cut to its box."""
    from PIL import Image, ImageDraw

    length, style = rng.integers(3, 10), rng.integers(7)
    alphabets = ["0123456789"] * 2 if style == 0 else ["bcdfghjklmnpqrstvwxyz", "aeiou"][:: rng.choice([-1, 1])]
    text = "".join(letters[rng.integers(len(letters))] for letters in (alphabets * 5)[:length])
    text = (str.upper, str.lower, str.capitalize)[style % 3](text)
    size = int(FONT_SIZES[0] * (FONT_SIZES[1] / FONT_SIZES[0]) ** rng.random())
    ink = Image.new("L", (size * (len(text) + 1), 2 * size))
    ImageDraw.Draw(ink).text((size // 4, size // 4), text, 255, _font(size), stroke_width=int(size > 22 and style > 4))
    ink = ink.crop(ink.getbbox())
    return ink.resize((max(round(ink.width * rng.uniform(0.75, 1.3)), 1), ink.height), Image.Resampling.BILINEAR)


@functools.cache
def _font(size: int) -> Any:
    """Aileron, which Pillow ships."""
    from PIL import ImageFont

    return ImageFont.load_default(size)


def _contrasting(behind: float, rng: np.random.Generator) -> tuple[int, ...]:
    colours = np.concatenate([rng.integers(256, size=(8, 3)), [[0] * 3, [255] * 3]])
    return tuple(colours[np.argmax(np.abs(colours.mean(1) - behind) >= CONTRAST)].tolist())
