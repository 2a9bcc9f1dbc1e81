"""The choice `attack=custom`, whose attackers follow the user's own class."""

import itertools

import torch
from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack, Attack, AttackSetup
from simulator.components.senders import Attackers
from simulator.components.updates import Updates
from simulator.custom import Context, CustomComponent, described, on_every_rank, seed_from
from simulator.data.tensors import tensors_of
from simulator.errors import ConfigError, require


@option("attack=custom")
class CustomAttack(CustomComponent, ActiveAttack):
    group, base = "attack", Attack

    @property
    def poisoned_share(self) -> float:  # type: ignore[override]
        return float(self.own.poisoned_share)

    def check(self, setup: AttackSetup) -> None:
        if not (self.falsifies or self.uses("poison")):
            raise ConfigError(f"{self.setting}: needs a method poison, alter or forge")
        share = self.own.poisoned_share
        require(isinstance(share, int | float) and 0 <= share <= 1, f"{self.setting}: poisoned_share", share, "0 to 1")
        self.own.check(setup)

    def uses(self, method: str) -> bool:
        return bool(self.own.uses(method))

    def acts_in(self, round: int) -> bool:
        return bool(self.call("acts_in", self.key(round), round))

    def poison(self, x: Tensor, y: Tensor, setup: AttackSetup) -> tuple[Tensor, Tensor]:
        """It runs within a step, which has seeded the generators, and in which nothing may wait for the device."""
        found = self.own.poison(x, y, setup)
        if not (isinstance(found, tuple) and len(found) == 2):
            raise self.misfit("poison", "two tensors, x and y", found)
        for name, tree, poisoned in zip("xy", (x, y), found, strict=True):
            for given, each in itertools.zip_longest(tensors_of(tree), tensors_of(poisoned)):
                if not all(map(torch.is_tensor, (each, given))) or (each.shape, each.dtype) != (
                    given.shape,
                    given.dtype,
                ):
                    raise self.misfit("poison", f"{name} as {described(given)}", each)
        return found

    def alter(self, updates: Tensor, senders: Attackers) -> Tensor:
        seed, is_sound = self.key(senders.round, int(senders.clients[0])), updates.isfinite().all()
        found = self.call("alter", seed, updates, senders, device=updates.device)
        altered = self.tensor("alter", found, updates.shape).to(updates.device)
        return self.finite("alter", altered) if is_sound else altered

    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        found = self.call("forge", seed_from(context.rng), honest, own, context)
        with on_every_rank():
            return self.finite("forge", self.tensor("forge", found, (own.width,), (len(own), own.width)))
