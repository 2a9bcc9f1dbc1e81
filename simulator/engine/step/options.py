"""What one call of `fit` asks of a trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from simulator.data.tensors import count_of
from simulator.engine.batches.batch import Batch, Extras, Loss, task_loss
from simulator.engine.step.learner import OptimizerState
from simulator.engine.step.loss_scales import LossScales
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.torch_internals import tree_map, without_function_modes

GradientHook = Callable[[Any], Mapping[str, Tensor]]
"""Of a `LocalStep`: what the optimiser is to take for each parameter's gradient [K, ...]."""


@dataclass(frozen=True)
class FitOptions:
    """What each of a pack's K clients is to minimise, and how."""

    lr: float | Tensor
    """A tensor has each client's [K]. A recorded step needs tensors, since a number would be frozen into it."""
    proximal: float | Tensor = 0.0
    anchor: Weights | None = None
    """The loss gains proximal / 2 * |w - anchor|^2. By default the anchor is the start."""
    loss: Loss = task_loss
    only: Sequence[str] | None = None
    """The parameters to train; by default all."""
    views: int = 0
    moments: OptimizerState | None = None
    """The optimisers' state [K, ...], which is changed in place. By default it is fresh."""
    scales: LossScales | None = None
    correction: Weights | None = None
    """Added to the gradient at every step [K, ...]."""
    extras: Extras = field(default_factory=dict)
    client_extras: Extras = field(default_factory=dict)
    """For the loss: what all clients share, and what leads with a client axis."""
    gradient: GradientHook | None = None
    memory: Weights = field(default_factory=dict)
    """The hook's own tensors [K, ...], which are changed in place."""
    is_update: bool = False
    """Whether the result will only be turned into an update."""

    def losses(self, module: nn.Module, batch: Batch) -> Tensor:
        """Each sample's loss [B]. One number for the batch is taken for their mean."""
        found = self.loss(module, batch)
        with without_function_modes():  # A record would take this for the loss asking for the batch's size.
            fits = isinstance(found, Tensor) and found.shape[:1] in ((), batch.rows.shape[:1])
        if not fits:
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise ConfigError(
                f"pack.fit: loss= gives {what}, not a loss for each of {len(batch.rows)} samples or their mean"
            )
        return found.flatten(1).sum(1) if found.dim() > 1 else found if found.dim() else found.expand(count_of(batch.y))

    def with_extras(self, batch: Batch) -> Batch:
        """The clients' batch, as the loss is to see it."""
        if not self.extras and not self.client_extras:
            return batch
        return replace(batch, shared_extras=self.extras, client_extras=self.client_extras)

    def of_member(self, member: int) -> "FitOptions":
        """What a loss or a hook sees of one client, as a pack of its own."""
        own = tree_map(lambda stack: stack[member : member + 1], (self.client_extras, self.memory))
        scales = self.scales and self.scales.of_member(member)
        return replace(self, client_extras=own[0], memory=own[1], scales=scales)
