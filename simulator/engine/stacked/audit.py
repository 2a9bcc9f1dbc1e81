"""The audit: one client's part of a step is done again on the module itself, alone and unpadded, and compared.

Both get one number in place of every random one, which turns dropout off. Neither changes the run.
"""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.stacked.fit import Fit
from simulator.engine.stacked.slots import Slots
from simulator.engine.stacked.step import RecordedStep, Step
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.step.hook import Passes
from simulator.record.draws import Drawing

NO_DRAW = 0.05
# How far a result may be off, as a share of what the step changes, by the type that its products are computed in.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# So many times as far as rounding the weights another way moves the module's own result. A deep model's sums gather
# more error than one rounding, so the weights move by at least the share below.
ROUNDINGS, LEAST_ROUNDING = 8, 1e-5
# Rounding can tip one ReLU or one maximum, and so move a gradient by several per cent. It won't at weights nearby.
NUDGES = 0.0, 1e-3, 2e-3

Results = dict[str, Tensor]


def difference(step: Step, fit: Fit, passes: Passes, tracer: Tracer, entries: np.ndarray) -> str | None:
    """What differs for the client with the most padding, if anything. `step` is ready to be taken for these entries."""
    place = len(entries) - 1 - int(fit.plan.count[entries][::-1].argmin())
    count, is_recorded = int(fit.plan.count[entries[place]]), isinstance(step, RecordedStep)
    # An accelerator's float32 convolutions keep only as many bits as float16.
    dtype = fit.trainer.precision.dtype or (torch.float32 if fit.device.type == "cpu" else torch.float16)
    eager = tracer.eager
    has_rnn = any(isinstance(layer, nn.RNNBase) for layer in eager.module.modules())  # cuDNN's draws are its own.
    draws = not isinstance(step, RecordedStep) or step.uniform.numel()

    def results(each: Step, row: int, take: Callable[[], object], nudge: float) -> Results:
        with each.undone():
            for name in fit.trained if nudge else ():
                w = each.tensors["weights", name][row]
                w.mul_(1 + nudge * torch.arange(w.numel(), device=w.device).float().sin().view(w.shape))
            before = _flat(each, row, count)
            take()
            return {
                group: values - before[group] * (group != "losses") for group, values in _flat(each, row, count).items()
            }

    def call(each: Step, by: Passes) -> None:
        with (
            tracer.plain_layers(),
            torch.backends.cudnn.flags(enabled=False) if has_rnn else nullcontext(),
            Drawing(NO_DRAW) if draws else nullcontext(),
        ):
            each.call(fit, by, None, with_hook=is_recorded)

    def replay() -> None:
        assert isinstance(step, RecordedStep)
        step.uniform.fill_(NO_DRAW)
        step.replay()

    slots = Slots(fit, 1).load(step.tensors, np.array([place]), 1)
    alone = Step(slots, {key: tensor[place : place + 1, :count] for key, tensor in step.cells.items()})
    floors = {group: 4 * torch.finfo().eps * values.norm() for group, values in _flat(alone, 0, count).items()}
    shares = dict.fromkeys(floors, TOLERANCES[dtype])
    if fit.trainer.local.optimizer != "sgd":
        # Adam first steps by the gradient's signs. An error of e flips about that share of them, which moves the step
        # by 2 sqrt(e). Its moments are held to the usual tolerance.
        shares["weights"] = 2 * TOLERANCES[dtype] ** 0.5
    for nudge in NUDGES:
        found = results(step, place, replay if is_recorded else lambda: call(step, passes), nudge)
        expected = results(alone, 0, lambda: call(alone, eager), nudge)
        if any(each["taken"].any() for each in (found, expected)) or not expected["weights"].isfinite().all():
            return None  # It has overflowed or diverged, which the run sees for itself.
        allowed = {group: shares[group] * values.norm() + floors[group] for group, values in expected.items()}
        if _beyond(found, expected, allowed):
            other = results(alone, 0, lambda: call(alone, eager), nudge + max(torch.finfo(dtype).eps, LEAST_ROUNDING))
            allowed = {
                group: most + ROUNDINGS * (other[group] - expected[group]).norm() for group, most in allowed.items()
            }
        if not (wrong := _beyond(found, expected, allowed)):
            return None
        group = wrong
    share = (found[group] - expected[group]).norm() / expected[group].norm()
    return f"a client's {group} after a step differ from the serial result, by {share:.1%} of the step"


def _flat(step: Step, row: int, count: int) -> Results:
    """Each group of one client's tensors as one vector. A buffer may hold infinities, as a mask does."""
    groups = step.changing() | {"losses": [step.losses[:, :count]]}
    return {
        group: torch.cat([tensor[row].flatten().float().nan_to_num(torch.nan, 0, 0) for tensor in tensors])
        for group, tensors in groups.items()
    }


def _beyond(found: Results, expected: Results, allowed: Results) -> str | None:
    return next((group for group, most in allowed.items() if not (found[group] - expected[group]).norm() <= most), None)
