"""What the components that users write have in common: finding and checking one, and its state between rounds.

To open a config group to users, give it a plain public class, and a `CustomComponent` that passes its calls to `own`.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.choices import Custom, derived
from simulator.errors import ConfigError, RunError
from simulator.notes import WARNING, Notes

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Context:
    """What a component gets in each round, if every rank makes the same call on it."""

    round: int
    state: dict[str, Any]
    """Its own, to change at will. It is checkpointed, and a round that is cut short leaves it as it was."""
    rng: np.random.Generator
    """It depends on the run's seed, the group and the round alone."""
    metrics: dict[str, Any]
    """Numbers to add to the round's line of metrics.jsonl."""
    warn: Callable[[str], None]
    """Logs a warning, once."""


@dataclass(frozen=True)
class CustomComponent(Custom):
    """The choice GROUP=custom. It stands in for the user's object, and checks what that returns."""

    run_seed: int = derived()

    group: ClassVar[str]
    base: ClassVar[type]
    """The public class that the user's must extend."""
    required: ClassVar[tuple[str, ...]] = ()
    """The methods that it must define."""

    @functools.cached_property
    def own(self) -> Any:
        """The user's object. Each rank makes one, and they are alike even if the constructor draws random numbers."""
        with seeded(self.key()):
            component = self.instantiate(self.group)
        if not isinstance(component, self.base):
            raise ConfigError(
                f"{self.setting}: gave a {type(component).__name__}, not a simulator.{self.base.__name__}"
            )
        if missing := [name for name in self.required if not overrides(component, self.base, name)]:
            raise ConfigError(f"{self.setting}: needs a method {missing[0]}")
        return component

    @property
    def setting(self) -> str:
        return f"{self.group}._target_={self._target_}"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "own"}

    def key(self, *keys: int) -> int:
        """A seed for `call`."""
        return randomness.key(self.run_seed, f"custom {self.group}", *keys)

    def call(self, method: str, seed: int, *arguments: Any, device: torch.device = HOST) -> Any:
        """One of the user's methods, which may draw from the global generators: they get this `seed`."""
        with seeded(seed, device):
            return getattr(self.own, method)(*arguments)

    def tensor(self, method: str, value: Any, *shapes: tuple[int, ...]) -> Tensor:
        """What a method has returned, as float32, if it is a tensor or an array of one of these shapes."""
        found = torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value
        if not isinstance(found, Tensor) or not found.is_floating_point() or found.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise self.misfit(method, f"a tensor of floats of shape {wanted}", value)
        return found.detach().float()

    def misfit(self, method: str, wanted: str, value: Any) -> ConfigError:
        return ConfigError(f"{self.setting}: {method} must return {wanted}, not {described(value)}")

    def finite(self, method: str, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise RunError(f"{self.setting}: {method} returned values that are not finite")
        return values


@contextlib.contextmanager
def on_every_rank() -> Iterator[None]:
    """For checks that fail on all ranks or on none."""
    try:
        yield
    except RunError as error:
        raise error.by_all() from None


def described(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return repr(value) if value is None or isinstance(value, int | float) else f"a {type(value).__name__}"


def overrides(component: object, base: type, method: str) -> bool:
    return getattr(getattr(component, method), "__func__", None) is not getattr(base, method)


def seed_from(rng: np.random.Generator) -> int:
    """A seed for `CustomComponent.call`. Each is another, and the generator's own draws stay as they were."""
    return int(rng.spawn(1)[0].integers(2**63))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = HOST) -> Iterator[None]:
    """Seed the global generators for a block. Those of the host then go on as if it hadn't been."""
    before = randomness.global_states(with_torch=True)
    randomness.seed_globals(seed, device)
    try:
        yield
    finally:
        randomness.restore_globals(before)


class ComponentContexts:
    """Each group's context for the round under way. Every rank has one of these, and they agree."""

    def __init__(self, seed: int, notes: Notes) -> None:
        self._seed, self._notes = seed, notes
        self.states: dict[str, dict[str, Any]] = {}
        """By group, after the last complete round."""
        self.begin(0)

    def begin(self, round_number: int) -> None:
        self.round = round_number
        self.metrics: dict[str, Any] = {}
        self._contexts: dict[str, Context] = {}

    def __getitem__(self, group: str) -> Context:
        if group not in self._contexts:
            rng = randomness.generator(self._seed, f"part {group}", self.round)
            state = copy.deepcopy(self.states.get(group, {}))
            self._contexts[group] = Context(self.round, state, rng, self.metrics, self.warn)
        return self._contexts[group]

    def warn(self, text: str) -> None:
        if WARNING + text not in self._notes:
            self._notes.warn(text)

    def commit(self) -> None:
        states = self.states | {group: context.state for group, context in self._contexts.items()}
        self.states = {group: state for group, state in states.items() if state}
