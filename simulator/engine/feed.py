"""From a plan to batches: gathered, augmented and mixed in the same way for every trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Plan
from simulator.engine.loader import Supply
from simulator.randomness import hashed

# A plan whose samples take less than this is gathered at once, since a call costs more than the copy.
AT_ONCE = 2**20


@dataclass(frozen=True, slots=True)
class Batch:
    """One client's B samples, as a loss sees them. In the engine, each tensor also leads with a client axis."""

    x: Tensor
    """[B, ...], or [B, V, ...] if V views were asked for."""
    y: Tensor
    rows: Tensor
    """The samples' rows in the data, by which anything known about each can be looked up."""
    member: Tensor
    """For each sample, its client's place in the pack, by which anything known about it can be looked up."""
    criterion: Callable[[Tensor, Tensor], Tensor]
    partner: tuple[Tensor, ...] = ()
    """Under mixup: the share of each sample itself, and the label and row of the one mixed into it."""

    def loss(self, output: Tensor) -> Tensor:
        """The task's loss for each sample [B], with label smoothing and mixup."""
        return self.mixed(lambda y, _: self.criterion(output, y))

    def mixed(self, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`term(y, rows)` [B]. Under mixup, it is weighted between a sample and its partner."""
        if not self.partner:
            return term(self.y, self.rows)
        share, y, rows = self.partner
        return share * term(self.y, self.rows) + (1 - share) * term(y, rows)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        x, y, rows, member = (change(tensor.to(self.x.device)) for tensor in (self.x, self.y, self.rows, self.member))
        return Batch(x, y, rows, member, self.criterion, tuple(map(change, self.partner)))


Loss = Callable[[nn.Module, Batch], Tensor]
"""Each sample's loss [B], for one client.

The other samples may be padding, so it may depend on them only if the task's own loss does, which rules padding out.
"""


def task_loss(module: nn.Module, batch: Batch) -> Tensor:
    return batch.loss(module(batch.x))


class Feed:
    """The plan as a table: a row for each entry, and a column for each of its samples.

    Short rows are padded with their own last sample, which is as finite as the real ones.
    """

    def __init__(
        self, loader: Supply, plan: Plan, batch_size: int, criterion: Callable[[Tensor, Tensor], Tensor], views: int = 0
    ) -> None:
        self._loader, self._criterion, self._views = loader, criterion, views
        places, counts = np.arange(plan.count.max(initial=0)), plan.count[:, None]
        self.real = places < counts
        rows = plan.rows[plan.first[:, None] + np.minimum(places, counts - 1)]
        self._rows, self._members = loader.index(rows), loader.index(plan.member)[:, None].expand(rows.shape)
        self._draws = self._partners = self._gathered = None

        augmentation = loader.augmentation
        if not (augmentation.names or augmentation.draws_for_images) or not rows.size:
            if rows.size * loader.shape.numel() * 4 <= AT_ONCE:
                self._gathered = loader.fetch(self._rows)
            return
        for_images, for_pairs, for_shares = (
            hashed(plan.seeds[plan.member], np.array(-purpose), plan.step)[:, None] for purpose in (1, 2, 3)
        )
        draws = np.zeros((*rows.shape, 0))
        if augmentation.draws_for_images:
            draws = augmentation.draw(
                hashed(hashed(for_images, places)[..., None], np.arange(views or 1)), *loader.shape[-2:]
            )
            self._draws = self._on_device(draws)
        if "mixup" in augmentation.names:
            batches = np.broadcast_to(places // batch_size, rows.shape)
            pairs = np.arange(len(rows))[:, None], np.lexsort((hashed(for_pairs, places), ~self.real, batches))
            shares = augmentation.coefficients(hashed(for_shares, np.unique(batches)))[:, batches[0]]
            partner_draws = None if self._draws is None else self._on_device(draws[pairs])
            self._partners = self._on_device(shares), loader.index(rows[pairs]), partner_draws

    def batch(self, entries: slice, columns: Any) -> Batch:
        """The tensors lead with an axis over the entries."""
        at = entries, columns
        rows = self._rows[at]
        partner: tuple[Tensor, ...] = ()
        if self._gathered is None:
            x, y = self._fetch(rows, self._draws, at)
        else:
            x, y = self._gathered[0][at], self._gathered[1][at]
        if self._partners is not None:
            shares, other_rows = self._partners[0][at], self._partners[1][at]
            other_x, other_y = self._fetch(other_rows, self._partners[2], at)
            x = torch.lerp(other_x, x, shares.view(*shares.shape, *[1] * (x.dim() - 2)))
            partner = shares, other_y, other_rows.to(x.device)
        if self._views and self._draws is None:
            x = x.unsqueeze(2).repeat(1, 1, self._views, *[1] * (x.dim() - 2))
        return Batch(x, y, rows, self._members[at], self._criterion, partner)

    def _fetch(self, rows: Tensor, draws: Tensor | None, at: tuple[slice, Any]) -> tuple[Tensor, Tensor]:
        x, y = self._loader.fetch(rows)
        if draws is None:
            return x, y
        if self._views:
            x = x.unsqueeze(2).expand(-1, -1, self._views, *x.shape[2:])
        draws = draws[at].flatten(0, 2)
        images, moved = self._loader.augmentation.apply(
            x.reshape(len(draws), -1, *x.shape[-2:]), y.flatten(0, 1), draws
        )
        return images.view(x.shape), moved.view(y.shape)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._loader.device)
