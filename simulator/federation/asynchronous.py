"""Clients that report as they finish, with no cohort to wait for."""

from simulator.federation.federation import Federation
from simulator.federation.workload import Workload
from simulator.population.flights import Arrivals, Flight, run_until


def next_arrivals(fed: Federation, flights: list[Flight], count: int) -> Arrivals:
    """In place of `fed.sample`: move the clock on until `count` clients have reported."""
    forecast = fed.forecast(Workload())
    arrivals = fed.group.alike(lambda: run_until(fed.sampler, flights, count, fed.round, fed.now, forecast))
    fed.now, fed.stats.is_timed = arrivals.now, False
    fed.metrics["bytes/down"] += arrivals.dispatched * Workload().download(fed.trainer.layout, fed.constant)
    return arrivals
