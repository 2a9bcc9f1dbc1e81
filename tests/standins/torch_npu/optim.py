"""The fused optimisers, with their traps.

From its first step, one keeps hold of the very tensors that were the parameters, gradients and state. So whatever
replaces any of them silently loses touch, as with the flat buffers of the real ones.
"""

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd


class _Fused(torch.optim.Optimizer):
    _held = None

    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def __del__(self):
        """The real buffers are freed with the optimiser, under any parameter that still points into them."""
        for _, _, data, *_ in self._held or ():
            data.host.detach().fill_(float("nan"))

    def _gather(self):
        self._held = [
            (group, p, p.data, p.grad, self._first_state(self.state[p], p, group))
            for group in self.param_groups
            for p in group["params"]
            if p.grad is not None
        ]

    @torch.no_grad()
    def step(self):
        if self._held is None:
            self._gather()
        for group, parameter, *held in self._held:
            assert parameter.device.type == "npu"
            self._update(group, parameter, *held)


class NpuFusedSGD(_Fused):
    def __init__(self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **options})

    def _first_state(self, state, parameter, group):
        return [state.setdefault("momentum_buffer", torch.zeros_like(parameter)) if group["momentum"] else None]

    def _update(self, group, parameter, data, gradient, buffers):
        options = {key: value for key, value in group.items() if key != "params"}
        sgd([data], [gradient], buffers, foreach=False, maximize=False, **options)


class NpuFusedAdam(_Fused):
    decoupled = False

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
        options = {"eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad, "beta1": betas[0], "beta2": betas[1]}
        super().__init__(params, {"lr": lr, **options})

    def _first_state(self, state, parameter, group):
        assert type(state.setdefault("step", 0)) is int
        kinds = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + group["amsgrad"]]
        return torch.tensor(float(state["step"])), [state.setdefault(k, torch.zeros_like(parameter)) for k in kinds]

    def _update(self, group, parameter, data, gradient, held):
        steps, (first, second, *largest) = held
        self.state[parameter]["step"] += 1
        options = {key: value for key, value in group.items() if key != "params"}
        options |= {"foreach": False, "maximize": False, "decoupled_weight_decay": self.decoupled}
        adam([data], [gradient], [first], [second], largest, [steps], **options)


class NpuFusedAdamW(NpuFusedAdam):
    decoupled = True
