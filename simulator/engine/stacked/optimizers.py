"""SGD, Adam and AdamW on stacked parameters, with the maths of `torch.optim` for each client."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from simulator.engine.local import LocalConfig
from simulator.engine.step.gradients import Gradient, Gradients, Scaled
from simulator.engine.step.learner import OptimizerState
from simulator.engine.step.loss_scales import LossScales
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Weights, each, norms
from simulator.kernels.operators import adam_step

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def fresh_moments(local: LocalConfig, parameters: Weights) -> OptimizerState:
    """The state of K optimisers before their first step, for parameters [K, ...]."""
    moments = {f"{kind}/{name}": w.new_zeros(w.shape) for kind in local.moments for name, w in parameters.items()}
    if local.optimizer != "sgd":
        moments |= {f"step/{name}": w.new_zeros(len(w)) for name, w in parameters.items()}
    return moments


class StackedOptimizer:
    """For one step of K clients, whose `options` have each one's moments, rate [K] and proximal factor [K]."""

    def __init__(self, local: LocalConfig, options: FitOptions, parameters: Weights, kernels: bool = False) -> None:
        self._kernels = kernels
        assert isinstance(options.lr, Tensor) and options.moments is not None
        self._local, self._lr, self._descent = local, options.lr, -options.lr
        self._proximal, self._anchors = (
            torch.as_tensor(options.proximal) if options.anchor else None,
            options.anchor or {},
        )
        self._correction, self._moments = options.correction or {}, {}
        for name, w in parameters.items():
            self._moments[name] = [options.moments[f"{kind}/{name}"] for kind in local.moments]
            if local.optimizer != "sgd":
                self._moments[name].insert(0, each(options.moments[f"step/{name}"], w))

    def scaled_step(self, weights: Weights, gradients: Gradients, scales: LossScales) -> Tensor | bool:
        """A step on gradients that carry the loss scales. Returns whether each member took it, without waiting."""
        factors = scales.value.reciprocal()
        dense = {name: each(factors, g := gradient.tensor()) * g for name, gradient in gradients.items()}
        gradients = Gradients({name: Gradient([g]) for name, g in dense.items()})
        if not scales.dynamic:
            self.step(weights, gradients)
            return True
        finite = torch.stack([g.isfinite().reshape(len(g), -1).all(1) for g in dense.values()]).all(0)
        changing = [t for name in dense for t in (weights[name], *self._moments[name])]
        before = [tensor.clone() for tensor in changing]
        self.step(weights, gradients)
        for tensor, old in zip(changing, before, strict=True):
            tensor.copy_(torch.where(each(finite, old), tensor, old))
        scales.update(finite)
        return finite

    def step(self, weights: Weights, gradients: Gradients) -> None:
        """Change `weights` in place. SGD is linear in the gradient, so it adds the terms without forming their sum."""
        local = self._local
        # One parameter after another, so that its passes follow each other while it is in the cache.
        whole: Iterable[tuple[str, Gradient]] = ((n, self._with_terms(n, weights[n], g)) for n, g in gradients.items())
        if local.clip is not None:
            dense = {name: gradient.tensor() for name, gradient in whole}
            factors = (local.clip / (norms(dense) + 1e-6)).clamp(max=1)
            whole = [(name, Gradient(scaled=[Scaled(g, factors)])) for name, g in dense.items()]
        for name, gradient in whole:
            w, decay = weights[name], local.decay(name)
            if decay and local.optimizer == "adamw":
                w.mul_(each(1 - self._lr * decay, w))
            elif decay:
                gradient.scaled.insert(
                    0, Scaled(w, decay)
                )  # First, since it reads the weights that SGD adds the terms to.
            (self._sgd if local.optimizer == "sgd" else self._adam)(w, gradient, *self._moments[name])

    def _with_terms(self, name: str, w: Tensor, gradient: Gradient) -> Gradient:
        if name in self._correction:
            gradient.dense.append(self._correction[name])
        if self._proximal is not None:
            gradient.scaled.append(Scaled(w, self._proximal, self._anchors[name]))
        return gradient

    def _sgd(self, w: Tensor, gradient: Gradient, velocity: Tensor | None = None) -> None:
        momentum, nesterov = self._local.momentum, self._local.nesterov
        if velocity is not None:
            gradient = Gradient([gradient.tensor()]) if nesterov else gradient
            gradient.add_to(velocity, keep=momentum)
            gradient = (
                Gradient(gradient.dense, scaled=[Scaled(velocity, momentum)]) if nesterov else Gradient([velocity])
            )
        gradient.add_to(w, self._descent)

    def _adam(
        self, w: Tensor, gradient: Gradient, steps: Tensor, first: Tensor, second: Tensor, *largest: Tensor
    ) -> None:
        g = gradient.tensor()
        steps.add_(1)
        # 1 - beta ** steps, without the cancellation that float32 would suffer.
        correction1, correction2 = (-torch.expm1(steps * math.log(beta)) for beta in (BETA1, BETA2))
        # Both sides of the fraction are multiplied by the second correction's root, which spares a pass.
        root = correction2.sqrt()
        epsilon, rate = EPSILON * root, each(self._descent, w) * root / correction1
        if self._kernels and not largest and g.is_contiguous():
            adam_step(w, first, second, g, epsilon, rate, BETA1, BETA2)
            return
        first.lerp_(g, 1 - BETA1)
        second.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
        if largest:
            second = torch.maximum(largest[0], second, out=largest[0])
        w.addcmul_(first / second.sqrt().add_(epsilon), rate)
