"""An `Update` on its way to the server: attack, compression, clipping, the aggregator and noise, in that order."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.components.attacks.attack import AttackChoice
from simulator.components.canaries import Canaries
from simulator.components.compression import CompressionChoice
from simulator.components.privacy import ClientLevel, Gaussian, Privacy
from simulator.components.rules.aggregator import AggregatorChoice
from simulator.components.rules.secure_sum import SecureSum
from simulator.components.senders import Attackers, Compressors, OwnState
from simulator.components.updates import Updates
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, RunError
from simulator.federation.messages import Gather, Mean, Message, Sum, Update, refuse_infinite
from simulator.federation.pack import Pack
from simulator.federation.resources import Resources
from simulator.federation.secure import SecureRound
from simulator.federation.update_store import UpdateStore
from simulator.federation.workload import Workload
from simulator.models.tying import named_aliases
from simulator.runtime.transfers import index_of, to_device

UPDATE, EACH_UPDATE, UNSENT, VOTES = "update", "updates", "unsent", "within the clip"


@dataclass(frozen=True)
class UpdatePipeline:
    """The components that act on updates. They leave buffers alone, which are only averaged."""

    attack: AttackChoice
    attackers: np.ndarray
    compression: CompressionChoice
    privacy: Privacy
    aggregator: AggregatorChoice
    on_server: Callable[[int], Weights]
    """What so many steps on the server's own samples change in the round's first global model."""

    @property
    def is_private(self) -> bool:
        return isinstance(self.privacy, ClientLevel)

    @property
    def is_plain(self) -> bool:
        return not (self.attack.falsifies or self.compression.is_lossy or self.is_private) and self.aggregator.is_mean


class UpdateReducer:
    """The updates of one exchange. Every rank has one, gives it its own packs, and then has it finish.

    If it `waits`, each pack goes to `hold` first, and all ranks call `forge` before any goes to `take`.
    """

    def __init__(
        self,
        resources: Resources,
        round_number: int,
        pipeline: UpdatePipeline,
        clients: np.ndarray,
        sizes: np.ndarray,
        workload: Workload,
        silent: int,
    ) -> None:
        """`clients` send the updates, each of which stands for so many samples. Others were asked, and are `silent`."""
        rule = pipeline.aggregator
        self._secure = (
            SecureRound(rule, resources, round_number, sizes, silent) if isinstance(rule, SecureSum) else None
        )
        self._workload, self._clients, self._sizes = workload, clients, sizes
        self._resources, self._round, self._pipeline = resources, round_number, pipeline
        self._trained, self._arrived = UpdateStore(resources.group), UpdateStore(resources.group)
        self.names: list[str] | None = None
        """The parameters that this rank's clients have sent, if they have sent an update."""
        is_attacked = pipeline.attack.falsifies and pipeline.attack.acts_in(round_number)
        self._is_false = np.isin(clients, pipeline.attackers) if is_attacked else np.zeros(len(clients), bool)
        self.waits = pipeline.attack.uses("forge") and 0 < self._is_false.sum() < len(clients)
        """Whether the attackers must see all updates before they send theirs."""
        self._forged: dict[int, Tensor] = {}
        """By place in the cohort."""

    def hold(self, pack: Pack, sent: dict[str, Message]) -> dict[str, Message]:
        """Keep a pack's parameters off the device. Returns its messages without them."""
        if (update := self._update_in(pack, sent)) is None:
            return sent
        parameters, buffers = self._split(update)
        self._keep(self._trained, pack, self._altered(pack, parameters))
        return sent | {UPDATE: replace(update, value=buffers)}

    def forge(self, everyones: list[list[str] | None]) -> None:
        """Given every rank's `names`."""
        self.names = next(filter(None, everyones), None)
        if not self.names:
            return
        places, updates = self._updates_in(self._trained)
        if (false := self._is_false[places]).any() and not false.all():
            forged = self._pipeline.attack.forge(updates[~false], updates[false], self._resources.components["attack"])
            rows = self._agreed("attack", forged).expand(int(false.sum()), -1)
            self._forged = dict(zip(places[false].tolist(), rows, strict=True))

    def take(self, pack: Pack, shares: Tensor, sent: dict[str, Message]) -> tuple[Tensor, dict[str, Message]]:
        """What is left of a pack's messages to be added up, and its clients' shares of a mean."""
        pipeline = self._pipeline
        if (update := self._update_in(pack, sent)) is None:
            return shares, sent
        if pipeline.is_plain:
            return shares, sent | {EACH_UPDATE: Gather(update.value, counted=False)} if update.each else sent
        if (update.weights is not None or update.groups is not None) and (
            pipeline.is_private or not pipeline.aggregator.is_mean
        ):
            raise ConfigError("Update(weights=, groups=): is a mean, so it takes no other aggregator, and no privacy")
        if self.waits:
            parameters, buffers = self._released(pack), _weights_in(update)
        else:
            parameters, buffers = self._split(update)
            parameters = self._altered(pack, parameters)
        if any(
            isinstance(m, Gather) and isinstance(m.value, dict) and m.value.keys() >= (parameters | buffers).keys()
            for m in sent.values()
        ):
            pack.events.add("honest copies")

        parameters, sizes = self._compressed(pack, parameters)
        if self._secure:
            if update.each or any(isinstance(m, Gather) and m.counted for m in sent.values()):
                raise ConfigError("aggregator=secure_sum: the algorithm needs single clients' messages, which it hides")
            if parameters:
                parameters, sizes = {}, np.full(len(sizes), self._secure.add(pack, _flattened(parameters)))
        of_buffers = sum(tensor[0].nbytes for name, tensor in buffers.items() if name not in pack.info.constant)
        pack.count(up=(sizes + of_buffers) * update.counted)
        if update.each:
            sent = sent | {EACH_UPDATE: Gather(parameters | buffers, counted=False)}
        if isinstance(privacy := pipeline.privacy, ClientLevel):
            pack.readback.later(_refuse_changes, {name: change.any() for name, change in buffers.items()})
            factors = privacy.clipping(parameters, self._clip(privacy))
            shares = (factors / self._resources.sampler.clients_per_round).float()
            if isinstance(privacy, Gaussian) and privacy.quantile is not None:
                sent = sent | {VOTES: Sum((factors == 1).float() - 0.5, counted=False)}
                pack.count(up=len(shares))
        if pipeline.aggregator.needs_all:
            self._keep(self._arrived, pack, parameters)
            parameters = {}
        return shares, sent | {UPDATE: Mean(parameters | buffers, False, weights=update.weights, groups=update.groups)}

    def finish(self, out: dict[str, Any], everyones: list[list[str] | None]) -> dict[str, Any]:
        """The exchange's result, given its combined messages and every rank's `names`."""
        resources, pipeline = self._resources, self._pipeline
        self.names, update = next(filter(None, everyones), None), out.get(UPDATE, {})
        if pipeline.aggregator.needs_all and self.names:
            merged = pipeline.aggregator.merge(self._updates_in(self._arrived)[1], resources.components["aggregator"])
            combined = to_device(self._agreed("aggregator", merged), resources.device)
            return out | {UPDATE: {name: t.clone() for name, t in self._unflattened(combined).items()} | update}
        if self._secure and self.names:
            mean = self._secure.mean(sum(shape.numel() for shape in self._shapes.values()))
            return {} if mean is None else out | {UPDATE: self._unflattened(mean) | update}
        if isinstance(pipeline.privacy, ClientLevel):
            # A round that nobody joins gets its noise too, or the model would tell of that.
            return {UPDATE: self._noised(pipeline.privacy, update, float(out.get(VOTES, 0)))}
        return out

    def _update_in(self, pack: Pack, sent: dict[str, Message]) -> Update | None:
        is_private, update = self._pipeline.is_private, sent.get(UPDATE)
        for key, message in sent.items():
            if isinstance(message, Update) and (key != UPDATE or not isinstance(message.value, dict)):
                raise ValueError(f"an Update must be a dictionary of weights, sent under the key {UPDATE!r}")
            if is_private and not isinstance(message, Update):
                raise ConfigError(f"privacy: the algorithm sends {key!r}, which is no Update and would get no noise")
        if not isinstance(update, Update):
            return None
        if pack.width != 1 and not self._pipeline.is_plain:
            raise ConfigError(
                "the algorithm's clients differ in width, "
                "and aggregator, privacy, compression and attack need updates of one size"
            )
        if update.each and (is_private or EACH_UPDATE in sent):
            fault = "they would get no noise under privacy" if is_private else "that key is taken"
            raise ConfigError(f"Update(each=True): gives every update under the key {EACH_UPDATE!r}, but {fault}")
        return update

    def _split(self, update: Update) -> tuple[Weights, Weights]:
        """Its parameters, which become the `names`, and its buffers."""
        buffers, layout = _weights_in(update), self._resources.trainer.layout
        self.names = [name for name in (*layout.parameters, *layout.frozen) if name in buffers]
        return {name: buffers.pop(name).detach() for name in self.names}, buffers

    def _altered(self, pack: Pack, parameters: Weights) -> Weights:
        attack, false = self._pipeline.attack, np.flatnonzero(self._is_false[pack.places])
        if not (len(false) and parameters and attack.uses("alter")):
            return parameters
        members, count = index_of(false, self._resources.device), int(self._is_false.sum())
        senders = Attackers(self._round, pack.clients[false], self._shapes, self._resources.seed, "attack", count)
        altered = attack.alter(_flattened({name: stack[members] for name, stack in parameters.items()}), senders)
        parameters = {name: stack.clone() for name, stack in parameters.items()}
        for name, stack in self._unflattened(altered).items():
            parameters[name][members] = stack.to(parameters[name].dtype)
        return parameters

    def _released(self, pack: Pack) -> Weights:
        """What `hold` has kept, with the forged updates in place of the attackers' own."""
        if not self.names:
            return {}
        rows = zip(pack.places.tolist(), torch.from_numpy(self._trained.pop(pack.places)), strict=True)
        sent = torch.stack([self._forged.get(place, row) for place, row in rows])
        return self._unflattened(to_device(sent, self._resources.device))

    def _compressed(self, pack: Pack, parameters: Weights) -> tuple[Weights, np.ndarray]:
        """With each client's bytes."""
        compression, numbers = self._pipeline.compression, sum(stack[0].numel() for stack in parameters.values())
        if not (compression.is_lossy and parameters):
            return parameters, np.full(len(pack.clients), 4 * numbers)
        updates, state = _flattened(parameters), OwnState(pack.state, "compression")
        if compression.error_feedback:
            if named_aliases(self._resources.trainer.module):  # Before version 0.3, they lengthened the residual.
                pack.state.forget_unlike(UNSENT, updates[0])
            updates = updates + pack.state.get(UNSENT, torch.zeros_like(updates[0]))
        senders = Compressors(self._round, pack.clients, self._shapes, self._resources.seed, "compression", state)
        found = compression.compress(updates, senders)
        sent, sizes = found if isinstance(found, tuple) else (found, np.full(len(updates), compression.size(numbers)))
        if compression.error_feedback:
            pack.state.set(UNSENT, updates - sent)
        return self._unflattened(sent), sizes

    def _clip(self, privacy: ClientLevel) -> float:
        return float(self._resources.components["privacy"].state.get("clip", privacy.clip))

    def _noised(self, privacy: ClientLevel, update: Weights, votes: float) -> Weights:
        """An adaptive bound moves too."""
        resources, layout, clip = self._resources, self._resources.trainer.layout, self._clip(privacy)
        seed, expected = privacy.secret or resources.seed, resources.sampler.clients_per_round
        rng, context = randomness.generator(seed, "noise", self._round), resources.components["privacy"]
        if isinstance(privacy, Gaussian) and privacy.quantile is not None:
            context.metrics["privacy/clip"] = clip
            context.state["clip"] = privacy.next_clip(clip, votes, expected, context.rng)
        frozen = [name for name in layout.frozen if name in (self._workload.shared or ())]
        self.names = self.names or [*filter(self._workload.shares, layout.parameters), *frozen]
        drawn = rng.standard_normal(size := sum(shape.numel() for shape in self._shapes.values()), np.float32)
        added = torch.from_numpy(privacy.correlated(drawn, context)) * (privacy.update_multiplier(expected) * clip)
        if canaries := privacy.canaries and Canaries(privacy, seed, size, context):
            added += torch.from_numpy(canaries.directions_sum()) * clip
        parts = self._unflattened(to_device(added, resources.device) / expected)
        noised = {name: update.get(name, 0) + part for name, part in parts.items()}
        if canaries:
            canaries.observe(torch.cat([part.flatten() for part in noised.values()]).cpu().numpy())
        return noised

    def _keep(self, store: UpdateStore, pack: Pack, parameters: Weights) -> None:
        def keep(rows: Tensor) -> None:
            refuse_infinite(rows.numpy(), UPDATE, pack.diverged)
            store.add(pack.places, pack.steps, rows.numpy())

        if parameters:
            pack.readback.later(keep, _flattened(parameters).float())

    def _updates_in(self, store: UpdateStore) -> tuple[np.ndarray, Updates]:
        """With their places in the cohort."""
        places, steps, blocks = store.shared(sum(shape.numel() for shape in self._shapes.values()))
        clients, sizes = self._clients[places], self._sizes[places]
        seed = randomness.key(self._resources.seed, "blocks", self._round)
        return places, Updates(blocks, self._shapes, clients, sizes, steps, seed, self._pipeline.on_server)

    def _agreed(self, group: str, result: Tensor) -> Tensor:
        """A component's result, which every rank has worked out for itself."""
        result, ranks = result.cpu().float().contiguous(), self._resources.group
        draws = repr(self._resources.components[group].rng.bit_generator.state)
        if ranks.size > 1 and len(set(ranks.gather((zlib.crc32(result.numpy().data), draws)))) > 1:
            raise RunError(
                f"round {self._round}: the {group} gave the ranks different results. It must not draw from a "
                "generator without a seed, nor use its context in a function of blocks"
            ).by_all()
        return result

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        layout = self._resources.trainer.layout
        return {
            name: layout.shapes[name] if name in layout.shapes else layout.frozen[name] for name in self.names or ()
        }

    def _unflattened(self, flat: Tensor) -> Weights:
        shapes = self._shapes
        parts = flat.split([shape.numel() for shape in shapes.values()], -1)
        return {name: part.reshape(flat.shape[:-1] + shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _weights_in(update: Update) -> Weights:
    assert isinstance(update.value, dict)
    return dict(update.value)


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
