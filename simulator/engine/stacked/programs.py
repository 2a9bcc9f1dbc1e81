"""Handing a fit's steps to their programs, many at a time. They work on each client's own tensors, not on slots."""

import numpy as np
import torch
from torch import Tensor

from simulator.engine.stacked.fit import SHARED, Fit
from simulator.engine.stacked.step import RecordedStep
from simulator.kernels.program import fill_uniform, run_steps
from simulator.runtime import signals

# The samples of one call stay in the cache, and a signal waits for no more than steps on so many weights.
BYTES_A_CALL, WEIGHTS_A_CALL = 2**21, 10**8


def run_programs(fit: Fit, steps: dict[int, RecordedStep]) -> None:
    """`steps` has one, with a program, for each number of columns in the fit."""
    plan, order, widest = fit.plan, fit.by_member, steps[max(steps)]
    table = np.zeros((len(order), 4), np.int64)
    for columns, step in steps.items():
        assert step.program is not None
        table[fit.columns[order] == columns if len(steps) > 1 else slice(None), :2] = (
            step.program.address,
            step.program.length,
        )
    table[:, 2], table[:, 3] = plan.member[order], np.diff(plan.member[order], prepend=-1)

    alive: list[Tensor] = []

    def by_client(stack: Tensor) -> tuple[int, int]:
        """The address of the first client's numbers, and the bytes to the next one's."""
        alive.append((stack if stack.stride(0) else stack[0]).contiguous())
        return alive[-1].data_ptr(), stack.stride(0) and stack.nbytes // len(stack)

    clients = [(0,) * 6]
    for key, tensor in fit.tensors.items():
        if key in fit.starts:  # Fresh moments need no memory of each client's.
            home = by_client(fit.homes[key]) if key in fit.homes else (widest.tensors[key].data_ptr(), 0)
            clients.append((*home, 0, *by_client(tensor), tensor.nbytes // len(tensor)))
        else:
            assert key not in fit.in_place or tensor.is_contiguous()
            clients.append((*by_client(tensor.expand(2, *tensor.shape) if key[0] == SHARED else tensor), 0, 0, 0, 0))

    draws = max(step.uniform.numel() for step in steps.values())
    size, weights = sum(t.nbytes for t in widest.cells.values()), sum(fit.trainer.layout.sizes.values()) // 4
    gathered = max(min(BYTES_A_CALL // size, WEIGHTS_A_CALL // weights), 1)
    uniform = torch.empty(min(gathered, len(order), max(BYTES_A_CALL // (size + 4 * draws), 1)), draws)
    seeds, losses = plan.layer_seeds(order) if draws else order, torch.zeros_like(fit.result.losses)
    for first in range(0, len(order), gathered):
        signals.check()
        part = slice(first, last := min(first + gathered, len(order)))
        cells = [tensor.contiguous() for tensor in fit.cells(order[part], max(steps)).values()]
        by_step = [
            (t.data_ptr(), 0, t.nbytes // len(t), 0, 0, 0) for t in (*cells, losses[part], widest.taken, uniform)
        ]
        slots = np.array([*clients, *by_step], np.int64)
        for start in range(first, last, len(uniform)):
            now = slice(start, min(start + len(uniform), last))
            if draws:
                fill_uniform(uniform[: now.stop - start], seeds[now])
            run_steps(table[now], slots)
            slots[:-2, 0] += len(uniform) * slots[:-2, 2]
    fit.result.losses.numpy()[order] = losses.numpy()
