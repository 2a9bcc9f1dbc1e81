"""The linear probe: one linear layer, trained centrally with all labels, on the features of a frozen backbone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.choices import Count, Fraction, Positive, Whole
from simulator.data.augment.augmentation import Augmentation, Steps, listed
from simulator.data.federated import FederatedData
from simulator.engine.batches.batch import Batch
from simulator.engine.batches.loader import Loader
from simulator.engine.ddp import CentralTrainer, Pool
from simulator.engine.local import LocalConfig
from simulator.engine.schedules import Cosine
from simulator.engine.weights import Layout, Weights
from simulator.errors import Diverged
from simulator.evaluation.pooled import measure_pooled
from simulator.federation.federation import Federation
from simulator.runtime.group import Group
from simulator.runtime.precision import Precision
from simulator.tasks.classification import Classification, labelled_rows

Backbone = Callable[[nn.Module, Tensor], Tensor]
"""A module's features [B, d] for a batch."""


@dataclass(frozen=True)
class Probe:
    epochs: Whole
    batch_size: Count
    lr: Positive
    momentum: Fraction
    augment: Steps
    standardize: bool

    def augmentation(self, data: FederatedData) -> Augmentation:
        return replace(data.augmentation, names=listed(self.augment)).fitted(data.x, "probe.augment")

    def score(self, fed: Federation, weights: Weights, backbone: Backbone) -> dict[str, float]:
        """Every rank must call it. The module stays in evaluation mode, and gets no gradient."""
        data, labelled = fed.data, labelled_rows(fed.data)
        rows = {name: np.flatnonzero(~np.isin(split.owner, data.set_aside)) for name, split in data.held_out.items()}
        rows = {name: own for name, own in rows.items() if len(own)} | {"train": labelled}
        found = measure_pooled(fed, weights, lambda module, x, y: {"x": backbone(module, x)}, rows)
        features = found.pop("train")["x"]
        shift, divisor = torch.zeros(()), torch.ones(())
        if self.standardize:
            deviation, shift = torch.std_mean(torch.from_numpy(features), 0, correction=0)
            divisor = deviation + 1e-3 * deviation.mean() + 1e-12
        on_device = shift.to(fed.device), divisor.to(fed.device)

        def train(group: Group, pool: Pool, prepare: Callable[[Tensor], Tensor]) -> Weights:
            return self._train(
                fed, group, pool, features.shape[1], lambda x: (prepare(x) - on_device[0]) / on_device[1]
            )

        if listed(self.augment):
            pool = Pool(Loader(replace(data, augmentation=self.augmentation(data)), fed.device), labelled)
            head = train(fed.group, pool, lambda x: backbone(fed.trainer.module, x))
        else:
            # Fixed features are computed once, and the layer is then too small to be worth sharing.
            fixed = replace(
                data, x=features, y=data.y[labelled], scaling=None, client_scaling=None, keep_integers=False
            )
            pool = Pool(Loader(replace(fixed, augmentation=Augmentation()), fed.device), np.arange(len(features)))
            head = fed.group.together(lambda: {} if fed.group.rank else train(Group(), pool, lambda x: x))[0]
        metrics = {}
        for split, own in found.items():
            logits = (torch.from_numpy(own["x"]) - shift) / divisor @ head["weight"].T + head["bias"]
            right = logits.argmax(1).numpy() == data.held_out[split].y[rows[split]]
            metrics[f"{split}/probe_accuracy"] = float(right.mean())
        return metrics

    def _train(
        self, fed: Federation, group: Group, pool: Pool, width: int, inputs: Callable[[Tensor], Tensor]
    ) -> Weights:
        layer = nn.Linear(width, len(fed.data.labels)).to(fed.device)
        batch_size = math.ceil(self.batch_size / group.size) * group.size
        local = LocalConfig.plain_sgd(batch_size, self.lr, self.momentum)
        trainer = CentralTrainer(layer, Classification(None, "none"), local, Precision(), group, fed.device)

        def loss(module: nn.Module, batch: Batch) -> Tensor:
            with torch.no_grad():
                x = inputs(batch.x)
            return batch.loss(module(x))

        state = {"model": {name: torch.zeros_like(w) for name, w in Layout(layer).held().items()}}
        schedule = Cosine(warmup=0, rounds=self.epochs, floor=0.0)
        try:
            for epoch in range(1, self.epochs + 1):
                key = randomness.key(fed.seed, "probe", epoch)
                state = trainer.epoch(state, pool, loss, schedule.lr_at(self.lr, epoch), key, "").state
        except Diverged:
            raise Diverged("the linear probe diverged. Try a lower probe.lr, or probe.standardize=true") from None
        return {name: tensor.cpu() for name, tensor in state["model"].items()}
