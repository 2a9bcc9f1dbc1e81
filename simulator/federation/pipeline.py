"""An `Update` on its way to the server: attack, compression, clipping, the aggregator and noise, in that order."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.aggregation.attacks import Attack
from simulator.aggregation.compression import Compression
from simulator.aggregation.privacy import Gaussian, Privacy
from simulator.aggregation.rules import Aggregator, Robust
from simulator.engine.weights import Weights, times
from simulator.errors import ConfigError
from simulator.federation.messages import Gather, Mean, Message, Update, refuse_infinite
from simulator.federation.pack import Pack
from simulator.federation.resources import Resources
from simulator.federation.update_store import UpdateStore
from simulator.runtime.transfers import to_device

UPDATE, EACH_UPDATE, UNSENT = "update", "updates", "unsent"


@dataclass(frozen=True)
class UpdatePipeline:
    """The parts that act on updates. They leave buffers alone, which are only averaged."""

    attack: Attack
    attackers: np.ndarray
    compression: Compression
    privacy: Privacy
    aggregator: Aggregator

    @property
    def is_private(self) -> bool:
        return isinstance(self.privacy, Gaussian)

    @property
    def is_plain(self) -> bool:
        is_robust = isinstance(self.aggregator, Robust)
        return not (self.attack.factor != 1 or self.compression.is_lossy or self.is_private or is_robust)


class UpdateReducer:
    """The updates of one exchange. Every rank has one, gives it its own packs, and then has it finish."""

    def __init__(self, resources: Resources, round_number: int, pipeline: UpdatePipeline, units: int) -> None:
        self._resources, self._round, self._pipeline, self._units = resources, round_number, pipeline, units
        self._store = UpdateStore(resources.group)
        self.names: list[str] | None = None
        """The parameters that this rank's clients have sent, if they have sent an update."""

    def take(self, pack: Pack, shares: Tensor, sent: dict[str, Message]) -> tuple[Tensor, dict[str, Message]]:
        """What is left of a pack's messages to be added up, and its clients' shares of a mean."""
        pipeline, update = self._pipeline, sent.get(UPDATE)
        for key, message in sent.items():
            if isinstance(message, Update) and (key != UPDATE or not isinstance(message.value, dict)):
                raise ValueError(f"an Update must be a dictionary of weights, sent under the key {UPDATE!r}")
            if pipeline.is_private and not isinstance(message, Update):
                raise ConfigError(f"privacy: the algorithm sends {key!r}, which is no Update and would get no noise")
        if not isinstance(update, Update) or not isinstance(update.value, dict):
            return shares, sent
        if update.each and (pipeline.is_private or EACH_UPDATE in sent):
            fault = "they would get no noise under privacy" if pipeline.is_private else "that key is taken"
            raise ConfigError(f"Update(each=True): gives every update under the key {EACH_UPDATE!r}, but {fault}")
        if pipeline.is_plain:
            return shares, sent | {EACH_UPDATE: Gather(update.value, counted=False)} if update.each else sent
        self.names = [name for name in self._resources.trainer.layout.parameters if name in update.value]
        buffers = dict(update.value)
        parameters = {name: buffers.pop(name).detach() for name in self.names}
        numbers = sum(tensor[0].numel() for tensor in parameters.values())
        size = len(shares) * pipeline.compression.size(numbers) + sum(tensor.nbytes for tensor in buffers.values())
        pack.count(up=size * update.counted)

        if any(
            isinstance(m, Gather) and isinstance(m.value, dict) and m.value.keys() >= update.value.keys()
            for m in sent.values()
        ):
            pack.events.add("honest copies")
        if pipeline.attack.factor != 1 and (false := np.isin(pack.clients, pipeline.attackers)).any():
            parameters = times(parameters, np.where(false, pipeline.attack.factor, 1))
        if pipeline.compression.is_lossy:
            parameters = self._unflattened(self._compressed(pack, _flattened(parameters)))
        if update.each:
            sent = sent | {EACH_UPDATE: Gather(parameters | buffers, counted=False)}
        if isinstance(pipeline.privacy, Gaussian):
            pack.readback.later(_refuse_changes, {name: change.any() for name, change in buffers.items()})
            shares = (pipeline.privacy.clipping(parameters) / self._resources.sampler.clients_per_round).float()
        if isinstance(pipeline.aggregator, Robust):
            pack.readback.later(functools.partial(self._keep, pack), _flattened(parameters))
            parameters = {}
        return shares, sent | {UPDATE: Mean(parameters | buffers, counted=False)}

    def finish(self, out: dict[str, Any], everyones: list[list[str] | None]) -> dict[str, Any]:
        """The exchange's result, given its combined messages and every rank's `names`."""
        resources, pipeline, layout = self._resources, self._pipeline, self._resources.trainer.layout
        self.names, update = next(filter(None, everyones), None), out.get(UPDATE, {})
        if isinstance(pipeline.aggregator, Robust) and self.names:
            blocks = functools.partial(self._store.each_block, sum(layout.shapes[name].numel() for name in self.names))
            combined = to_device(pipeline.aggregator.combine(blocks, self._units), resources.device)
            return out | {UPDATE: {name: t.clone() for name, t in self._unflattened(combined).items()} | update}
        if isinstance(pipeline.privacy, Gaussian):
            # A round that nobody joins gets its noise too, or the model would tell of that.
            rng, names = randomness.generator(resources.seed, "noise", self._round), self.names or layout.parameters
            noise = {
                name: to_device(pipeline.privacy.noise(layout.shapes[name], rng), resources.device) for name in names
            }
            return {
                UPDATE: {
                    name: update.get(name, 0) + each / resources.sampler.clients_per_round
                    for name, each in noise.items()
                }
            }
        return out

    def _keep(self, pack: Pack, rows: Tensor) -> None:
        refuse_infinite(rows.numpy(), UPDATE, pack.diverged)
        self._store.add(pack.places, rows.numpy())

    def _compressed(self, pack: Pack, updates: Tensor) -> Tensor:
        resources, compression = self._resources, self._pipeline.compression
        if compression.keeps_error:
            updates = updates + pack.state.get(UNSENT, torch.zeros_like(updates[0]))
        generators = (
            randomness.generator(resources.seed, "compression", self._round, k) for k in pack.clients.tolist()
        )
        sent = compression.compressed(updates, generators)
        if compression.keeps_error:
            pack.state.set(UNSENT, updates - sent)
        return sent

    def _unflattened(self, flat: Tensor) -> Weights:
        shapes = {name: self._resources.trainer.layout.shapes[name] for name in self.names or ()}
        parts = flat.split([shape.numel() for shape in shapes.values()], -1)
        return {name: part.reshape(flat.shape[:-1] + shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def unprotected(buffer: str) -> ConfigError:
    return ConfigError(
        f"privacy: training changes the buffer {buffer}, as BatchNorm does its statistics, and buffers get no noise. "
        "Use a model without any, such as one with model.norm=group"
    )


def _refuse_changes(has_changed: dict[str, Tensor]) -> None:
    if changed := next((name for name, flag in has_changed.items() if flag), None):
        raise unprotected(changed)


def _flattened(parameters: Weights) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in parameters.values()], 1)
