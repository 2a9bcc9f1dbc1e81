"""One model that learns step by step with a torch optimiser: a client of the serial engine, or a central model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from simulator.engine.local import LocalConfig
from simulator.engine.step.loss_scales import LossScales
from simulator.engine.weights import Layout, Weights
from simulator.runtime.platforms import platform_of
from simulator.runtime.precision import Precision

OptimizerState = dict[str, Tensor]
"""An optimiser's state, as KIND/PARAMETER, where a kind is one of `Local.moments` or `step`."""


class Learner:
    """It trains the parameters `names`. Call `module`, which need not be the one given, for the forward pass."""

    def __init__(
        self, module: nn.Module, names: Sequence[str], local: LocalConfig, precision: Precision, device: torch.device
    ) -> None:
        self._dtypes = {name: tensor.dtype for name, tensor in Layout(module).held().items()}
        self._amp = precision.training(module, local.optimizer_spec(names), device)
        self.module, self._local, self._device = self._amp.module, local, device
        self.layout = Layout(self.module, Layout(module).parameters)
        self._platform = platform_of(device)
        self._saturates = self._platform.saturates()

    @torch.no_grad()
    def begin(self, weights: Weights, lr: float, moments: OptimizerState | None = None) -> None:
        """Start from these weights, with fresh optimiser state unless it is given."""
        self.layout.load(weights)
        self._start, held, masters = weights, self.layout.held(), self._amp.masters
        for name, master in masters.items():
            if master is not held[name]:
                master.copy_(weights[name])
        self._optimizer = self._amp.fresh_optimizer()
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        for key, tensor in (moments or {}).items():
            kind, _, name = key.partition("/")
            self._optimizer.state[masters[name]][kind] = self._step_count(tensor) if kind == "step" else tensor.clone()
        self.module.train()

    def step(
        self,
        batches: Sequence[Callable[[], Tensor]],
        scales: LossScales | None = None,
        proximal: tuple[float, Weights] | None = None,
        agree: Callable[[bool], bool] = bool,
        correction: Weights | None = None,
        own_gradients: Callable[[], tuple[Tensor, Weights]] | None = None,
    ) -> tuple[Tensor, bool]:
        """One step on the sum of the batches' losses. Returns that sum, and whether the step was taken.

        `scales` holds one scale. Under DDP, `agree` tells whether any rank has overflowed. In place of batches,
        `own_gradients` may give the loss, and gradients that carry the whole scale.
        """
        amp, losses, correction = self._amp, [], correction or {}
        scale = (float(scales.value) if scales else 1.0) / (1.0 if own_gradients else amp.scale)
        watching = scales is not None and scales.dynamic
        self._optimizer.zero_grad()
        if watching and self._saturates:
            self._platform.take_overflow()
        for number, batch in enumerate(batches, 1):
            with amp.forward():
                loss = batch()
            amp.backward(loss if scale == 1 else loss * scale, number == len(batches))
            losses.append(loss.detach())
        if own_gradients:
            loss, found = own_gradients()
            losses.append(loss)
            for name, gradient in found.items():
                master = amp.masters[name]
                master.grad = gradient.clone() if master.grad is None else master.grad.copy_(gradient)
        for name in correction.keys() & amp.masters.keys():
            if (parameter := amp.masters[name]).grad is None:
                parameter.grad = torch.zeros_like(parameter)  # It is corrected even if the loss hasn't used it.
        trained = {name: p for name, p in amp.masters.items() if p.grad is not None}
        gradients: list[Any] = [p.grad for p in trained.values()]
        taken = True
        if scales and watching:
            taken = not agree(self._overflowed(gradients))
            scales.update(torch.tensor([taken], device=scales.value.device))
        if taken:
            with torch.no_grad():
                for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
                    if scale != 1:
                        gradient.mul_(1 / scale)
                    if gradient.is_sparse and (proximal or correction or not self._local.takes_sparse_gradients):
                        parameter.grad = gradient = gradient.to_dense()
                    if name in correction:
                        gradient.add_(correction[name])
                    if proximal:
                        gradient.add_((parameter - proximal[1][name]).mul_(proximal[0]))
            if self._local.clip is not None:
                torch.nn.utils.clip_grad_norm_(trained.values(), self._local.clip)
            self._optimizer.step()
        return sum(losses[1:], losses[0]), taken

    def casting(self) -> AbstractContextManager[Any]:
        """For a forward pass in the run's precision."""
        return self._amp.forward()

    def live_weights(self) -> Weights:
        """The very memory of the parameters that the optimiser changes, and of the module's other weights."""
        return {name: tensor.detach() for name, tensor in (self.layout.held() | self._amp.masters).items()}

    def weights(self) -> Weights:
        """The present weights, which may share memory with the module's."""
        weights = self.live_weights()
        for name, tensor in weights.items():
            if tensor.dtype != self._dtypes[name]:
                # The module has a rounded copy. What it has left alone must not come back rounded.
                start = self._start[name]
                weights[name] = torch.where(tensor == start.to(tensor.dtype), start, tensor.to(start.dtype))
        return weights

    def moments(self) -> OptimizerState:
        state = self._optimizer.state
        return {
            f"{kind}/{name}": torch.as_tensor(value).to_dense().to(self._device, torch.float32, copy=True)
            for name, master in self._amp.masters.items()
            for kind, value in state.get(master, {}).items()
            if value is not None
        }

    def _overflowed(self, gradients: list[Tensor]) -> bool:
        if self._saturates:
            return self._platform.take_overflow()
        return not torch.stack([gradient.to_dense().isfinite().all() for gradient in gradients]).all()

    def _step_count(self, count: Tensor) -> Any:
        """In the form that this optimiser keeps it."""
        if not self._local.fused:
            return count.to("cpu", copy=True)
        return count.clone() if self._optimizer.defaults.get("fused") else int(count)
