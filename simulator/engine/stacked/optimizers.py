"""SGD, Adam and AdamW on stacked parameters, with the maths of `torch.optim` for each client."""

import math
from typing import Any

import torch
from torch import Tensor

from simulator.engine.gradients import Gradient, Gradients
from simulator.engine.learner import OptimizerState
from simulator.engine.local import LocalConfig
from simulator.engine.loss_scales import LossScales
from simulator.engine.options import FitOptions
from simulator.engine.weights import Weights, add_scaled, each

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def fresh_moments(local: LocalConfig, parameters: Weights) -> OptimizerState:
    """The state of K optimisers before their first step, for parameters [K, ...]."""
    moments = {f"{kind}/{name}": w.new_zeros(w.shape) for kind in local.moments for name, w in parameters.items()}
    if local.optimizer != "sgd":
        moments |= {f"step/{name}": w.new_zeros(len(w)) for name, w in parameters.items()}
    return moments


class StackedOptimizer:
    """For one fit of one pack. The proximal term pulls the parameters [K, ...] towards `anchors`.

    If the learning rate is a tensor, every step must be one of all K clients.
    """

    def __init__(self, local: LocalConfig, options: FitOptions, parameters: Weights, anchors: Weights) -> None:
        self._local, self._lr, self._proximal, self._anchors = local, options.lr, options.proximal, anchors
        self._descent, self._is_pulled = -options.lr, isinstance(options.proximal, Tensor) or options.proximal != 0
        self._correction = options.correction or {}
        kept, self._moments = options.moments or fresh_moments(local, parameters), {}
        for name, w in parameters.items():
            self._moments[name] = [kept[f"{kind}/{name}"] for kind in local.moments]
            if local.optimizer != "sgd":
                self._moments[name].insert(0, each(kept[f"step/{name}"], w))

    def scaled_step(self, members: slice, weights: Weights, gradients: Gradients, scales: LossScales) -> Tensor | bool:
        """A step on gradients that carry the loss scales. Returns whether each member took it, without waiting."""
        factors = scales.value[members].reciprocal()
        dense = {name: each(factors, g := gradient.tensor()) * g for name, gradient in gradients.items()}
        gradients = Gradients({name: Gradient([g]) for name, g in dense.items()})
        if not scales.dynamic:
            self.step(members, weights, gradients)
            return True
        finite = torch.stack([g.isfinite().reshape(len(g), -1).all(1) for g in dense.values()]).all(0)
        changing = [t for name in dense for t in (weights[name], *(m[members] for m in self._moments[name]))]
        before = [tensor.clone() for tensor in changing]
        self.step(members, weights, gradients)
        for tensor, old in zip(changing, before, strict=True):
            tensor.copy_(torch.where(each(finite, old), tensor, old))
        scales.update(members, finite)
        return finite

    def step(self, members: slice, weights: Weights, gradients: Gradients) -> None:
        """Change `weights`, the parameters of some of the pack's members, in place."""
        local = self._local
        for name in gradients.keys() & self._correction:
            gradients[name].dense.append(self._correction[name][members])
        if local.optimizer == "sgd" and local.clip is None and not local.nesterov:
            for name, gradient in gradients.items():
                self._fused_sgd(name, members, weights[name], gradient)
            return
        dense = {name: gradient.tensor() for name, gradient in gradients.items()}
        if self._is_pulled:
            for name, g in dense.items():
                dense[name] = (weights[name] - self._anchors[name][members]).mul_(self._proximal).add_(g)
        if local.clip is not None:
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in dense.values()]).norm(dim=0)
            factors = (local.clip / (norms + 1e-6)).clamp(max=1)
            dense = {name: g * each(factors, g) for name, g in dense.items()}
        for name, g in dense.items():
            w, decay = weights[name], local.decay(name)
            if local.optimizer == "adamw":
                w.mul_(_against(1 - self._lr * decay, w))
            elif decay:
                g = g.add(w, alpha=decay)
            (self._sgd if local.optimizer == "sgd" else self._adam)(name, members, w, g)

    def _fused_sgd(self, name: str, members: slice, w: Tensor, gradient: Gradient) -> None:
        """The step is linear in the gradient, so its terms are added where they belong without being formed."""
        lr, decay, proximal = self._lr, self._local.decay(name), self._proximal
        if self._local.momentum:
            velocity = self._moments[name][0][members].mul_(self._local.momentum)
            gradient.add_to(velocity)
            if self._is_pulled:
                add_scaled(velocity, w - self._anchors[name][members], proximal)
            if decay:
                velocity.add_(w, alpha=decay)
            add_scaled(w, velocity, self._descent)
            return
        if self._is_pulled:
            anchor = self._anchors[name][members]
            w.lerp_(anchor, _against(lr * (proximal + decay), w))
            if decay:
                add_scaled(w, anchor, self._descent * decay)
        elif decay:
            add_scaled(w, w, self._descent * decay)
        gradient.add_to(w, self._descent)

    def _sgd(self, name: str, members: slice, w: Tensor, g: Tensor) -> None:
        if momentum := self._local.momentum:
            velocity = self._moments[name][0][members].mul_(momentum).add_(g)
            g = g.add(velocity, alpha=momentum) if self._local.nesterov else velocity
        add_scaled(w, g, self._descent)

    def _adam(self, name: str, members: slice, w: Tensor, g: Tensor) -> None:
        steps, first, second, *largest = (moment[members] for moment in self._moments[name])
        steps.add_(1)
        first.lerp_(g, 1 - BETA1)
        second.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
        if largest:
            second = torch.maximum(largest[0], second, out=largest[0])
        # 1 - beta ** steps, without the cancellation that float32 would suffer.
        correction1, correction2 = (-torch.expm1(steps * math.log(beta)) for beta in (BETA1, BETA2))
        denominator = second.sqrt().div_(correction2.sqrt()).add_(EPSILON).mul_(correction1)
        if isinstance(self._descent, Tensor):
            add_scaled(w, first / denominator, self._descent)
        else:
            w.addcdiv_(first, denominator, value=self._descent)


def _against(factor: float | Tensor, stack: Tensor) -> Any:
    return each(factor, stack) if isinstance(factor, Tensor) else factor
