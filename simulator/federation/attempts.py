"""A round is tried until its costs were foreseen as they turn out. Only the last attempt leaves a trace.

Who meets a deadline is decided before anyone trains, by the algorithm's `Workload`. Where that proves wrong, the round
is rehearsed with all who were asked, and then done by what each has taken. A buffer travels only once it has changed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from simulator.federation.federation import Federation
from simulator.federation.server_step import State
from simulator.federation.workload import Asking

GROUP, REHEARSES, CHANGING = "system", "rehearses", "changing buffers"


def run_round(fed: Federation, before: State, train: Callable[[], State]) -> State:
    """`train` begins the round, and gives the state after it."""
    learnt, undo, system = dict(fed.components.states.get(GROUP, {})), fed.undoing(), fed.sampler.system

    def attempt() -> State:
        while True:
            undo()
            fed.constant = fed.packer.cost.constant.difference(learnt.get(CHANGING, ()))
            after = fed.on_safe_route(train)
            if fed.is_rehearsal or not (changed := _changed(fed, before, after)):
                return after
            learnt[CHANGING] = sorted({*learnt.get(CHANGING, ()), *changed})

    fed.is_rehearsal, fed.rehearsed = False, []
    # Under privacy, how one client is judged must not depend on what the others have done.
    rehearses = bool(learnt.get(REHEARSES) or (fed.pipeline.is_private and system.deadline))
    if not rehearses:
        after, askings = attempt(), fed.stats.askings
        if (system.deadline or system.over_selection) and not all(_was_foreseen(fed, each) for each in askings):
            rehearses = learnt[REHEARSES] = True
            fed.notes.info(f"from round {fed.round} on, each round is rehearsed to learn how long each client takes")
        rehearses |= any(each.lacks_witness(bool(system.deadline)) for each in askings)
    if rehearses:
        fed.is_rehearsal = True
        attempt()
        fed.is_rehearsal, fed.rehearsed = False, fed.stats.askings
        after = attempt()
    if learnt:
        fed.components[GROUP].state.update(learnt)
    return after


def _was_foreseen(fed: Federation, asking: Asking) -> bool:
    cohort = asking.cohort[asking.has_worked(asking.cohort.clients)]
    foreseen, taken = (fed.forecast(asking.workload, known)(cohort, fed.now) for known in (None, asking))
    return bool((abs(foreseen - taken) <= 1e-12 * taken).all())


def _changed(fed: Federation, before: State, after: State) -> list[str]:
    """The buffers taken for constant that the round has changed, in any of the server's models."""
    flags: dict[str, Tensor] = {}
    for key in before.keys() & after.keys() if fed.constant else ():
        old, new = before[key], after[key]
        for name in fed.constant.intersection(old, new) if isinstance(old, dict) and isinstance(new, dict) else ():
            if isinstance(new[name], Tensor) and new[name] is not old[name]:
                flags[name] = torch.ne(new[name], old[name]).any() | flags.get(name, False)
    changed: list[str] = []
    if flags:
        fed.checks.later(lambda found: changed.extend(name for name, flag in found.items() if flag), flags)
        fed.checks.wait()
    return changed
