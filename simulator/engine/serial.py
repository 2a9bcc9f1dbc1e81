"""The reference trainer: one client after another, on the module itself, with `torch.optim`."""

import numpy as np
import torch

from simulator.engine.batches import Plan
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals
from simulator.runtime import signals


class SerialTrainer(Trainer):
    def fit(self, weights: Weights, plan: Plan, lr: float, proximal: float) -> tuple[Weights, np.ndarray]:
        starts = self.layout.expanded(weights, len(plan.seeds))
        trained = {name: start.new_empty(start.shape) for name, start in starts.items()}
        rows = self.loader.index(plan.rows)
        losses = torch.zeros(len(plan.step), device=self.loader.device)
        self.module.train()
        for member, seed in enumerate(plan.seeds.tolist()):
            seed_globals(seed, self.loader.device)
            start = {name: tensor[member] for name, tensor in starts.items()}
            self.layout.load(start)
            held = self.layout.held()
            parameters = {name: held[name] for name in self.layout.parameters}
            optimizer = self._optimizer(list(parameters.values()), lr)
            for entry in np.flatnonzero(plan.member == member).tolist():
                signals.check()
                optimizer.zero_grad()
                losses[entry] = self._backward(rows.narrow(0, int(plan.first[entry]), int(plan.count[entry])))
                if proximal:
                    for name, parameter in parameters.items():
                        if parameter.grad is not None:
                            parameter.grad = (parameter.detach() - start[name]).mul_(proximal).add_(parameter.grad)
                if self.local.clip is not None:
                    torch.nn.utils.clip_grad_norm_(parameters.values(), self.local.clip)
                optimizer.step()
            for name, tensor in self.layout.held().items():
                trained[name][member] = tensor.detach()
        self.module.zero_grad()
        return trained, losses.cpu().numpy()

    def _backward(self, rows: torch.Tensor) -> torch.Tensor:
        """Accumulate the gradient of the mean loss over `rows`, batch by batch. Returns the summed loss."""
        sums = []
        for batch in rows.split(self.local.batch_size):
            x, y = self.loader.fetch(batch)
            loss = self.task.loss(self.module(x), y, self.local.label_smoothing).sum()
            (loss / len(rows)).backward()
            sums.append(loss.detach())
        return sum(sums[1:], sums[0])

    def _optimizer(self, parameters: list[torch.Tensor], lr: float) -> torch.optim.Optimizer:
        local = self.local
        if local.optimizer == "sgd":
            return torch.optim.SGD(parameters, lr, local.momentum, 0, local.weight_decay, local.nesterov)
        adam = torch.optim.AdamW if local.optimizer == "adamw" else torch.optim.Adam
        return adam(parameters, lr, weight_decay=local.weight_decay, amsgrad=local.amsgrad)
