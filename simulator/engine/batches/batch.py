"""From a plan to batches: gathered, augmented, mixed and poisoned in the same way for every trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.tensors import Tensors, first_tensor, map_tensors
from simulator.engine.batches.loader import SampleLoader
from simulator.engine.batches.plan import Plan
from simulator.randomness import hashed
from simulator.runtime.transfers import to_device
from simulator.torch_internals import tree_flatten, tree_map, tree_unflatten

# A plan whose samples take less than this is gathered at once, since a call costs more than the copy.
AT_ONCE = 2**20
PREPARED = "prepared"

Extras = dict[str, Any]
"""What a loss needs besides the batch: tensors, or dictionaries of them, by name."""


@dataclass(frozen=True, slots=True)
class Batch:
    """One client's B samples, as a loss sees them. In the engine, each tensor also leads with a client axis."""

    x: Tensors
    """[B, ...], or [B, V, ...] if V views were asked for. Samples of several tensors give a tuple or a dictionary."""
    y: Tensors
    rows: Tensor
    """The samples' rows in the data, by which anything known about each can be looked up."""
    member: Tensor
    """For each sample, its client's place in the pack, by which anything known about it can be looked up."""
    criterion: Callable[[Tensor, Tensor], Tensor]
    partner: tuple[Tensors, ...] = ()
    """Under mixup: the share of each sample itself, and the label and row of the one mixed into it."""
    shared_extras: Extras = field(default_factory=dict)
    client_extras: Extras = field(default_factory=dict)

    @property
    def extras(self) -> Extras:
        """What `pack.fit` was given as `extras`, and this client's part of its `client_extras`."""
        return self.shared_extras | self.client_extras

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
        """Change each tensor that leads with the client axis."""
        x, y, *partner = (map_tensors(change, each) for each in (self.x, self.y, *self.partner))
        rows, member = (change(to_device(each, first_tensor(x).device)) for each in (self.rows, self.member))
        own = self.client_extras and tree_map(change, self.client_extras)
        return Batch(x, y, rows, member, self.criterion, tuple(partner), self.shared_extras, own)


Loss = Callable[[nn.Module, Batch], Tensor]
"""Each sample's loss [B], for one client."""


def task_loss(module: nn.Module, batch: Batch) -> Tensor:
    return batch.loss(module(batch.x))


class Batches:
    """The plan as tables: a row for each entry, and a column for each of its samples.

    Short rows are padded with their own last sample, which is as finite as the real ones.
    """

    def __init__(
        self,
        loader: SampleLoader,
        plan: Plan,
        batch_size: int,
        criterion: Callable[[Tensor, Tensor], Tensor],
        views: int = 0,
        columns: int | None = None,
    ) -> None:
        """With `columns`, the tables have that many, and which tables there are doesn't depend on the plan."""
        self._loader, self._criterion, self._views = loader, criterion, views
        places, counts = np.arange(columns or plan.count.max(initial=0)), plan.count[:, None]
        self.real = places < counts
        self.amounts = plan.amounts(self.real)
        """How much each sample counts."""
        self.shares = self._on_device((self.amounts / plan.totals[:, None]).astype(np.float32))
        """Of its entry's mean loss."""
        self._form: Any = None
        rows = plan.rows[in_plan := plan.first[:, None] + np.minimum(places, counts - 1)]
        self.tables = {"rows": loader.index(rows), "member": loader.index(plan.member)[:, None].expand(rows.shape)}
        if plan.labels is not None:
            self.tables["y"] = self._on_device(plan.labels[in_plan])

        if loader.poisoning and ((marked := loader.poisoning.marked(plan, rows)).any() or columns):
            self.tables["poisoned"] = self._on_device(marked)

        augmentation = loader.augmentation
        if not (augmentation.names or augmentation.draws_for_images) or not rows.size:
            if loader.is_plain and not columns and rows.size * loader.shape.numel() * 4 <= AT_ONCE:
                self.tables = self.fetched(self.tables)
            return
        for_images, for_pairs, for_shares = (
            hashed(plan.seeds[plan.member], np.array(-purpose), plan.step)[:, None] for purpose in (1, 2, 3)
        )
        draws = None
        if augmentation.draws_for_images:
            draws = augmentation.draw(
                hashed(hashed(for_images, places)[..., None], np.arange(views or 1)), *augmentation.sides(loader.shape)
            )
            self.tables["draws"] = self._on_device(draws)
        if "mixup" in augmentation.names:
            batches = np.broadcast_to(places // batch_size, rows.shape)
            pairs = np.arange(len(rows))[:, None], np.lexsort((hashed(for_pairs, places), ~self.real, batches))
            shares = augmentation.coefficients(hashed(for_shares, np.unique(batches)))[:, batches[0]]
            self.tables |= {"own_share": self._on_device(shares), "partner_rows": loader.index(rows[pairs])}
            if plan.labels is not None:
                self.tables["partner_y"] = self._on_device(plan.labels[in_plan[pairs]])
            if draws is not None:
                self.tables["partner_draws"] = self._on_device(draws[pairs])

    def batch(self, entries: slice, columns: Any) -> Batch:
        """The tensors lead with an axis over the entries."""
        return self.assembled({name: table[entries, columns] for name, table in self.tables.items()})

    def fetched(self, cells: dict[str, Tensors]) -> dict[str, Tensors]:
        """A part of the tables, with the samples that its rows stand for."""
        cells = dict(cells)
        for whose in ("", "partner_"):
            if f"{whose}rows" in cells and f"{whose}x" not in cells:
                cells[f"{whose}x"], y = self._loader.fetch(cells[f"{whose}rows"])
                cells.setdefault(f"{whose}y", y)
        return cells

    def prepared(self, cells: dict[str, Tensor]) -> dict[str, Tensor]:
        """For a part of the tables, the tensors of its batch: augmented, mixed and poisoned."""
        cells = self.fetched(cells)
        x, y = self._augmented(cells, "")
        partner: list[Tensor] = []
        if (shares := cells.get("own_share")) is not None:
            other_x, other_y = self._augmented(cells, "partner_")
            x = torch.lerp(other_x, x, shares.view(*shares.shape, *[1] * (x.dim() - 2)))
            partner = [shares, other_y, to_device(cells["partner_rows"], x.device)]
        if self._loader.poisoning and (marked := cells.get("poisoned")) is not None:
            if partner:
                partner[1] = self._loader.poisoning.among(marked, x, partner[1])[1]
            x, y = self._loader.poisoning.among(marked, x, y)
        if self._views and "draws" not in cells:
            x = map_tensors(lambda each: torch.stack([each] * self._views, 2), x)
        tensors = [x, y, cells["rows"], cells["member"], *partner]
        if not self._loader.is_plain:
            tensors, self._form = tree_flatten(tensors)
        return {f"{PREPARED} {place}": tensor for place, tensor in enumerate(tensors)}

    def assembled(self, cells: dict[str, Tensor]) -> Batch:
        """The batch for a part of the tables, which may have been `prepared`."""
        tensors = (cells if f"{PREPARED} 0" in cells else self.prepared(cells)).values()
        x, y, rows, member, *partner = tensors if self._loader.is_plain else tree_unflatten(tensors, self._form)
        return Batch(x, y, rows, member, self._criterion, tuple(partner))

    def _augmented(self, cells: dict[str, Tensor], whose: str) -> tuple[Tensor, Tensor]:
        x, y, draws = cells[f"{whose}x"], cells[f"{whose}y"], cells.get(f"{whose}draws")
        if draws is None:
            return x, y
        if self._views:
            x = x.unsqueeze(2).expand(-1, -1, self._views, *x.shape[2:])
        draws = draws.flatten(0, 2)
        images, moved = self._loader.augmentation.apply(
            x.reshape(len(draws), -1, *x.shape[-2:]), y.flatten(0, 1), draws
        )
        return images.view(x.shape), moved.view(y.shape)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array), self._loader.device)
