"""A model for vertical FL: each party has a network on its own features, and the first party joins their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.files.decoding import plain_name
from simulator.data.tables.table import column_of
from simulator.errors import ConfigError, nearest, require
from simulator.models.architecture import Architecture
from simulator.notes import some

KEY = "algorithm.parties"


class Joined(nn.Module):
    """The outputs are added as logits, or go side by side into a `head`."""

    def __init__(self, parties: list[nn.Module], places: list[np.ndarray], axis: int, head: nn.Module | None) -> None:
        super().__init__()
        self.parties, self.head, self.axis, self.counts = nn.ModuleList(parties), head, axis, list(map(len, places))
        self.order: Tensor
        self.register_buffer("order", torch.from_numpy(np.concatenate(places)), persistent=False)
        self.is_in_order = bool((self.order.diff() == 1).all())

    def outputs(self, x: Tensor) -> list[Tensor]:
        parts = (x if self.is_in_order else x.index_select(self.axis, self.order)).split(self.counts, self.axis)
        return [party(own) for party, own in zip(self.parties, parts, strict=True)]

    def join(self, outputs: Sequence[Tensor]) -> Any:
        return sum(outputs[1:], outputs[0]) if self.head is None else self.head(torch.cat(list(outputs), 1).relu())

    def forward(self, x: Tensor) -> Any:
        return self.join(self.outputs(x))


@dataclass(frozen=True)
class Parties(Architecture):
    """An architecture in which each party has a network of the kind `each`, on its own features."""

    each: Architecture
    held: int | tuple[tuple[str | int, ...], ...]
    """How many parties share the features evenly; or the columns of each, by name or by number."""
    width: int | None
    """Of a party's output, if there is a head."""
    columns: tuple[str, ...] = ()
    """For a table, the one that each feature comes from."""

    def for_columns(self, encoding: dict[str, Any]) -> Architecture:
        return replace(self, columns=tuple(map(column_of, encoding.get("features", ()))))

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        axis = -2 if len(shape) > 1 and not self.columns else -1  # Pictures are cut into bands of rows.
        places, parties = self._places(self.columns or tuple(map(str, range(shape[axis])))), []
        for own in places:
            sizes = list(shape)
            sizes[axis] = len(own)
            parties.append(self.each.build(tuple(sizes), self.width or classes))
        return Joined(parties, places, axis, nn.Linear(len(places) * self.width, classes) if self.width else None)

    def _places(self, columns: tuple[str, ...]) -> list[np.ndarray]:
        names = list(dict.fromkeys(columns))
        if isinstance(self.held, int):
            require(2 <= self.held <= len(names), KEY, self.held, f"from 2 to the {len(names)} columns")
            held = [list(own) for own in np.array_split(np.array(names), self.held)]
        else:
            known, held = {plain_name(name): name for name in names}, []
            require(len(self.held) > 1 and all(self.held), KEY, "[...]", "two or more lists of columns")
            for own in self.held:
                if unknown := [str(name) for name in own if plain_name(str(name)) not in known]:
                    raise ConfigError(
                        f"{KEY}: {unknown[0]} is no column of features. {nearest(unknown[0], names, names[:20])}"
                    )
                held.append([known[plain_name(str(name))] for name in own])
            listed, counts = np.unique(np.concatenate(held), return_counts=True)
            if len(twice := listed[counts > 1]):
                raise ConfigError(f"{KEY}: {twice[0]} is listed twice")
            if left := np.setdiff1d(names, listed).tolist():
                raise ConfigError(f"{KEY}: no party holds {some(left)}. Give it to one, or add it to data.ignore")
        return [np.flatnonzero(np.isin(columns, own)) for own in held]
