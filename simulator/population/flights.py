"""Asynchronous clients: each sets out with the model of its day, and arrives when the clock says."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from simulator.population.cohort import Cohort
from simulator.population.sampling import Forecast, Sampler
from simulator.runtime import signals

Flight = tuple[float, int, int, float, bool]
"""The time of arrival, the client, the server steps before it set out, its effort, and whether it reports."""


class Arrivals(NamedTuple):
    cohort: Cohort
    """In ascending order."""
    versions: np.ndarray
    """For each, the server steps before it set out."""
    flights: list[Flight]
    """Those still under way, as a heap."""
    dispatched: int
    now: float

    @property
    def versions_in_flight(self) -> list[int]:
        return sorted({version for _, _, version, _, reports in self.flights if reports})


def run_until(
    sampler: Sampler, flights: list[Flight], count: int, round_number: int, now: float, forecast: Forecast
) -> Arrivals:
    """Run the clock until `count` clients have reported, keeping `sampler.clients_per_round` under way.

    Clients that are due at one instant arrive in ascending order, and before any other sets out. One that has reported
    sets out again only after the server's step.
    """
    rng, flights, dispatched = sampler.generator(round_number), list(flights), 0
    busy = {flight[1] for flight in flights}
    arrived: list[tuple[int, int, float]] = []
    while len(arrived) < count:
        signals.check()
        due = flights[0][0] if flights else math.inf
        if due > now and len(flights) < sampler.clients_per_round:
            clients, now = sampler.wait_for(rng, sampler.clients_per_round - len(flights), now, busy, due)
            cohort, reports = sampler.fates(rng, clients, True)
            columns = (
                now + forecast(cohort, now),
                clients,
                np.full(len(clients), round_number - 1),
                cohort.effort,
                reports,
            )
            for flight in zip(*(column.tolist() for column in columns), strict=True):
                heapq.heappush(flights, flight)
            busy.update(clients.tolist())
            dispatched += len(clients)
            continue
        now, client, version, effort, has_reported = heapq.heappop(flights)
        if has_reported:
            arrived.append((client, version, effort))
        else:
            busy.remove(client)
    clients, versions, efforts = map(np.array, zip(*sorted(arrived), strict=True))
    return Arrivals(Cohort(clients, efforts), versions, flights, dispatched, now)
