"""The numbers that a setting may take, as part of its type. `config/schema.py` refuses any other."""

import math
from typing import Annotated, NamedTuple


class Range(NamedTuple):
    """The limits of a number, as in `Annotated[int, Range(1, 100)]`."""

    least: float = -math.inf
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def holds(self, value: float) -> bool:
        return self.least <= value <= self.most and self.above < value < self.below

    def __str__(self) -> str:
        limits = {"at least": self.least, "above": self.above, "at most": self.most, "below": self.below}
        given = {word: f"{limit:,}" for word, limit in limits.items() if math.isfinite(limit)}
        if given.keys() == {"at least", "at most"}:
            return "from {} to {}".format(*given.values())
        return " and ".join(map(" ".join, given.items()))


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Positive = Annotated[float, Range(above=0)]
NotNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Fraction = Annotated[float, Range(0, below=1)]
