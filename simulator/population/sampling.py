"""Drawing a round's cohort. The draws depend on the seed and the round, and on the clock only if that is asked for."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, NoClientsOnline
from simulator.population.clock import Clock, SystemConfig
from simulator.population.cohort import Cohort
from simulator.randomness import generator
from simulator.runtime import signals

Forecast = Callable[[Cohort, float], np.ndarray]
"""The seconds that each client will take, if it starts at the given time."""

LONGEST_WAIT = 100_000  # Periods, or changes in a trace.


class Draw(NamedTuple):
    cohort: Cohort
    """The clients that report, in ascending order."""
    asked: Cohort
    """All that have received the model, in ascending order."""
    start: float
    """When the round starts, which is later than asked if nobody was online."""
    end: float
    """Until when the server waits, however soon the cohort reports."""


@dataclass(frozen=True)
class Sampler:
    clock: Clock
    data: FederatedData
    clients_per_round: int
    """Clients a round."""
    poisson: bool
    """Whether each client's fate is independent of the others', as privacy accounting assumes."""
    secret: int | None = None
    """Takes the seed's place, where nobody may know who takes part."""

    @property
    def system(self) -> SystemConfig:
        return self.clock.system

    @property
    def asked(self) -> int:
        """How many clients a round asks, with those that `system.over_selection` adds."""
        return math.ceil(round(self.clients_per_round * (1 + self.system.over_selection), 6))

    def generator(self, round_number: int, turn: int = 0) -> np.random.Generator:
        return generator(self.secret or self.clock.seed, "cohort", round_number, *([turn] if turn else []))

    def draw(
        self, round_number: int, now: float, forecast: Forecast, clients: np.ndarray | None = None, turn: int = 0
    ) -> Draw:
        """Who is asked is drawn too, unless `clients` are given. Each `turn` of a round has draws of its own."""
        rng, system, population = self.generator(round_number, turn), self.system, self.data.population
        wanted = self.clients_per_round
        if clients is not None:
            if len(clients) != self.asked:
                wanted = math.ceil(round(len(clients) / (1 + system.over_selection), 6))
            clients = rng.permutation(np.sort(clients[self.clock.online(clients, now)]))  # The last ones straggle.
        elif self.poisson:
            clients = self.any(rng, rng.binomial(population, wanted / population))
            clients = clients[self.clock.online(clients, now)]
        else:
            clients, now = self.wait_for(rng, self.asked, now)
        drawn, reports = self.fates(rng, clients, self.poisson or len(clients) < wanted)
        has_samples = self.data.sizes(clients) > 0
        cohort, asked, end = drawn[reports & has_samples], drawn[has_samples], now
        if system.deadline is not None:
            cohort = self._in_time(cohort, lambda cohort: forecast(cohort, now) <= system.deadline)
            # Under privacy, no client's data may move the clock, which decides who else is online or late.
            end += system.deadline * (self.poisson or len(cohort) < min(len(asked), wanted))
        if system.over_selection:
            cohort = cohort[np.argsort(forecast(cohort, now), kind="stable")[:wanted]]
        if not len(cohort) and end == now and self.clock.has_absences:
            # Or the same few clients would be online for ever.
            end = min(self.clock.next_chance(self.data.trainers, now), now + system.period)
        return Draw(cohort[np.argsort(cohort.clients)], asked[np.argsort(asked.clients)], now, end)

    def checked(self, given: object, source: str) -> np.ndarray:
        """The numbers of some clients that may train, as `source` has given them."""
        listed = given.tolist() if hasattr(given, "tolist") else given
        clients = np.array(sorted(listed) if isinstance(listed, set | frozenset) else listed)
        if clients.ndim != 1 or (clients.dtype.kind not in "iu" and len(clients)):
            fault = f"a list of whole numbers is wanted, not {clients.dtype} of shape {clients.shape}"
        elif len(odd := clients[(clients < 0) | (clients >= self.data.clients) | np.isin(clients, self.data.unseen)]):
            fault = f"there is no client number {odd[0]} that trains"
        elif len(np.unique(clients)) < len(clients):
            fault = f"client number {np.bincount(clients).argmax()} is given more than once"
        else:
            return clients.astype(np.int64)
        raise ConfigError(f"{source}: {fault}").by_all()

    def fates(self, rng: np.random.Generator, clients: np.ndarray, independent: bool) -> tuple[Cohort, np.ndarray]:
        """How much work each drawn client does, and whether it reports."""
        system, (effort, failing, lagging) = self.system, rng.random((3, len(clients)))
        late = lagging < system.stragglers if independent else np.arange(len(clients)) >= system.punctual(len(clients))
        reports = (failing >= system.client_dropout) & ~(late & (system.partial_work == "drop"))
        return Cohort(clients, np.where(late, effort, 1)), reports

    def wait_for(
        self,
        rng: np.random.Generator,
        count: int,
        now: float,
        busy: Collection[int] | None = None,
        until: float = math.inf,
    ) -> tuple[np.ndarray, float]:
        """Up to `count` clients, as soon as any is online, and that time; none if that is not before `until`.

        Where some are `busy`, only the others are drawn, and only those that have samples.
        """

        def idle(clients: np.ndarray) -> np.ndarray:
            if busy is None:
                return clients
            return clients[np.array([each not in busy for each in clients.tolist()]) & (self.data.sizes(clients) > 0)]

        first, population, tried = now, self.data.population, count
        for _ in range(LONGEST_WAIT):
            # Ever more candidates are tried, so that the cost follows the count and not the population.
            candidates = idle(self.any(rng, min(tried, population)))
            found = candidates[self.clock.online(candidates, now)][:count]
            if len(found) < count and tried < population:
                tried *= 4
            elif len(found):
                return found, now
            elif (now := self.clock.next_chance(candidates, now)) >= until:
                if until < math.inf:
                    return found, until
                break
            else:
                signals.check()
        raise NoClientsOnline(
            f"no client that could train comes online after {first:,.0f} simulated seconds. "
            "Resume with the rounds done so far, or start a run whose clients are available for longer"
        )

    def any(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.data.among_seen(rng.choice(self.data.population, count, replace=False))

    def _in_time(self, cohort: Cohort, fits: Callable[[Cohort], np.ndarray]) -> Cohort:
        """Where partial work is kept, a slow client does as much as fits, which is found by halving."""
        if self.system.partial_work == "keep" and not (whole := fits(cohort)).all():
            low, high = np.zeros(len(cohort)), cohort.effort
            for _ in range(30):
                good = fits(Cohort(cohort.clients, middle := (low + high) / 2))
                low, high = np.where(good, middle, low), np.where(good, high, middle)
            cohort = Cohort(cohort.clients, np.where(whole, cohort.effort, low))
        return cohort[fits(cohort)]
