"""SGD, Adam and AdamW on stacked parameters, with the maths of `torch.optim` for each client."""

import math

import torch
from torch import Tensor

from simulator.engine.local import Local
from simulator.engine.stacked.gradients import Gradient, Gradients
from simulator.engine.weights import Weights

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class StackedOptimizer:
    """For one round of one pack. `anchors` are where the parameters [K, ...] started."""

    def __init__(self, local: Local, lr: float, proximal: float, parameters: Weights, anchors: Weights) -> None:
        self._local, self._lr, self._proximal, self._anchors = local, lr, proximal, anchors
        self._moments = {name: [torch.zeros_like(w) for _ in range(local.moments)] for name, w in parameters.items()}
        if local.optimizer != "sgd":
            self._steps = {name: w.new_zeros(len(w), *[1] * (w.dim() - 1)) for name, w in parameters.items()}

    def step(self, members: slice, weights: Weights, gradients: Gradients) -> None:
        """Change `weights`, the parameters of some of the pack's members, in place."""
        local = self._local
        if local.optimizer == "sgd" and local.clip is None and not local.nesterov:
            for name, gradient in gradients.items():
                self._fused_sgd(name, members, weights[name], gradient)
            return
        dense = {name: gradient.tensor() for name, gradient in gradients.items()}
        if self._proximal:
            for name, g in dense.items():
                dense[name] = (weights[name] - self._anchors[name][members]).mul_(self._proximal).add_(g)
        if local.clip is not None:
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in dense.values()]).norm(dim=0)
            factors = (local.clip / (norms + 1e-6)).clamp_(max=1)
            dense = {name: g * factors.view(-1, *[1] * (g.dim() - 1)) for name, g in dense.items()}
        for name, g in dense.items():
            w = weights[name]
            if local.optimizer == "adamw":
                w.mul_(1 - self._lr * local.weight_decay)
            elif local.weight_decay:
                g = g.add(w, alpha=local.weight_decay)
            (self._sgd if local.optimizer == "sgd" else self._adam)(name, members, w, g)

    def _fused_sgd(self, name: str, members: slice, w: Tensor, gradient: Gradient) -> None:
        """The step is linear in the gradient, so its terms are added where they belong without being formed."""
        lr, decay, proximal = self._lr, self._local.weight_decay, self._proximal
        if self._local.momentum:
            velocity = self._moments[name][0][members].mul_(self._local.momentum)
            gradient.add_to(velocity)
            if proximal:
                velocity.add_(w - self._anchors[name][members], alpha=proximal)
            if decay:
                velocity.add_(w, alpha=decay)
            w.add_(velocity, alpha=-lr)
            return
        if proximal:
            anchor = self._anchors[name][members]
            w.lerp_(anchor, lr * (proximal + decay))
            if decay:
                w.add_(anchor, alpha=-lr * decay)
        elif decay:
            w.add_(w, alpha=-lr * decay)
        gradient.add_to(w, -lr)

    def _sgd(self, name: str, members: slice, w: Tensor, g: Tensor) -> None:
        if momentum := self._local.momentum:
            velocity = self._moments[name][0][members].mul_(momentum).add_(g)
            g = g.add(velocity, alpha=momentum) if self._local.nesterov else velocity
        w.add_(g, alpha=-self._lr)

    def _adam(self, name: str, members: slice, w: Tensor, g: Tensor) -> None:
        first, second, *largest = (moment[members] for moment in self._moments[name])
        steps = self._steps[name][members].add_(1)
        first.lerp_(g, 1 - BETA1)
        second.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
        if largest:
            second = torch.maximum(largest[0], second, out=largest[0])
        # 1 - beta ** steps, without the cancellation that float32 would suffer.
        correction1, correction2 = (-torch.expm1(steps * math.log(beta)) for beta in (BETA1, BETA2))
        denominator = second.sqrt().div_(correction2.sqrt()).add_(EPSILON).mul_(correction1)
        w.addcdiv_(first, denominator, value=-self._lr)
