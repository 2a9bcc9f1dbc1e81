"""Matrix factorisation for a table of ratings in which each client is a user."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from simulator.choices import Count, derived, option
from simulator.errors import require
from simulator.models.architecture import Architecture


class Factorised(nn.Module):
    """The last layer, `user`, is the user's vector and bias. A method with personal heads keeps it private."""

    def __init__(self, ids: list[int], others: int, width: int, outputs: int) -> None:
        super().__init__()
        self.width, self.tables = width, nn.ModuleList(nn.Embedding(count + 1, width + outputs, 0) for count in ids)
        self.others = nn.Linear(others, width + outputs, bias=False) if others else None
        self.user = nn.Linear(width, outputs)
        with torch.no_grad():
            for table in self.tables.parameters():
                table.mul_(0.1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [table(x[:, place].long()) for place, table in enumerate(self.tables)]
        item = sum(parts[1:] + ([self.others(x[:, len(parts) :])] if self.others else []), parts[0])
        return self.user(item[:, : self.width]) + item[:, self.width :]


@option("model=recommender")
class Recommender(Architecture):
    width: Count
    ids: list[int] = derived()
    """How many each column has."""

    takes_ids = True

    def for_columns(self, encoding: dict[str, Any]) -> Architecture:
        return replace(self, ids=list(map(len, encoding.get("ids", {}).values())))

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        require(self.ids and len(shape) == 1, "model", self.name, "given a table with data.ids, and no data.window")
        return Factorised(self.ids, shape[0] - len(self.ids), self.width, classes)
