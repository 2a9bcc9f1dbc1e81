"""What a client's work costs on the simulated clock, in units of one sample of a plain training step.

The work is done once on the module itself, and its multiplications are counted. So any loss, hook or measure has its
cost, which is the same under every trainer. That trial changes nothing.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simulator import randomness
from simulator.data.tensors import cloned, map_tensors, picked
from simulator.engine.batches.batch import Batch, task_loss
from simulator.engine.counting.cost import Counter, tensors_in
from simulator.engine.step.gradients import Gradients
from simulator.engine.step.hook import Draws, LocalStep, StepBatch
from simulator.engine.step.options import FitOptions
from simulator.engine.step.passes import EagerPasses
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.record.graph import may_read_values, memory_of, written_arguments
from simulator.record.python_state import PythonState
from simulator.record.recorder import READERS


class Meter:
    """`trainer` is that of the client's width. `weights` are the client's, and `model` the whole global ones."""

    def __init__(self, whole: Trainer) -> None:
        self._whole = whole
        self._known: dict[Hashable, int] = {}

    def of_fit(
        self, trainer: Trainer, weights: Weights, model: Weights, rows: np.ndarray, options: FitOptions, batches: int
    ) -> float:
        """For each sample of a step of so many `batches`. `options` are one client's, and `rows` some of its own."""
        rows = self._batch_of(rows)
        return self._step(trainer, weights, rows, options, batches) / self._unit(trainer, weights, model, rows)

    def is_plain(self, trainer: Trainer, options: FitOptions) -> bool:
        """Whether such a step is the unit itself."""
        trains_all = len(options.only or trainer.layout.parameters) == len(trainer.layout.parameters)
        is_usual = options.loss is task_loss and not (options.gradient or options.views)
        return trainer is self._whole and trains_all and is_usual

    def of_pass(
        self,
        trainer: Trainer,
        weights: Weights,
        model: Weights,
        rows: np.ndarray,
        measure: Callable[..., object],
        masked: bool,
    ) -> float:
        """For each sample that `measure(module, x, y)` is given without gradients. A `masked` one takes `real` too."""
        rows = self._batch_of(rows)

        @torch.no_grad()
        def work(eager: EagerPasses, own: Weights, x: Tensor, y: Tensor) -> None:
            with eager.on(own):
                measure(eager.module.eval(), x, y, *[torch.ones(len(rows), device=trainer.loader.device)] * masked)

        count = self._count(trainer, weights, rows, work, [measure], ())
        return count and count / self._unit(trainer, weights, model, rows)

    def _batch_of(self, rows: np.ndarray) -> np.ndarray:
        return np.resize(rows, min(self._whole.local.batch_size, self._whole.loader.most_samples))

    def _unit(self, trainer: Trainer, weights: Weights, model: Weights, rows: np.ndarray) -> int:
        whole = self._whole
        return self._step(whole, weights if trainer is whole else whole.layout.held() | model, rows, FitOptions(0.0), 1)

    def _step(self, trainer: Trainer, weights: Weights, rows: np.ndarray, options: FitOptions, batches: int) -> int:
        names, views = options.only or trainer.layout.parameters, options.views or trainer.task.views

        def work(eager: EagerPasses, own: Weights, x: Tensor, y: Tensor) -> None:
            x = map_tensors(lambda each: torch.stack([each] * views, 1), x) if views else x
            places = trainer.loader.index(rows[None])
            batch = Batch(picked(x, None), picked(y, None), places, torch.zeros_like(places), trainer.criterion)
            shares = torch.full((1, len(rows)), 1 / len(rows), device=trainer.loader.device)
            part = StepBatch(batch, shares, torch.zeros_like(shares), (batch,) * (batches - 1))
            stack, draws = {name: w[None] for name, w in own.items()}, Draws(np.zeros(1, int), shares.device)
            eager.module.train()
            hooked = replace(options, scales=None, gradient=options.gradient or LocalStep.gradient)
            LocalStep(eager, hooked, stack, names, [part], draws).run()

        return self._count(trainer, weights, rows, work, [options.loss, options.gradient], (*names, views, batches))

    def _count(
        self,
        trainer: Trainer,
        weights: Weights,
        rows: np.ndarray,
        work: Callable[[EagerPasses, Weights, Tensor, Tensor], None],
        functions: Sequence[Any],
        kind: Hashable,
    ) -> int:
        """The multiplications of `work`, which calls the `functions`.

        A count is kept only if it would be the same for any client in any round, so the ranks can't disagree.
        """
        given = [getattr(each, "func", each) for each in functions if each]
        are_ours = all(str(getattr(each, "__module__", "")).startswith("simulator.") for each in given)
        key = trainer, kind, *(getattr(each, "__code__", None) for each in given)
        if are_ours and key in self._known:
            return self._known[key]
        # The cost of ragged samples would depend on which they are.
        x, y = trainer.loader.fetch(trainer.loader.index(0 * rows if trainer.loader.is_ragged else rows))
        with _leaving_no_trace(trainer, functions) as trial, _Reading(trial) if are_ours else contextlib.nullcontext():
            own = {name: w.detach().clone() for name, w in weights.items()}
            work(_CountingPasses(trainer, trial), own, cloned(x), cloned(y))
        if are_ours and (trainer.stacks_passes or not trial.reads_values):
            self._known[key] = trial.products
        return trial.products


class _CountingPasses(EagerPasses):
    """A sample's pass counts one more, so that a model without any product has a cost too."""

    def __init__(self, trainer: Trainer, counter: Counter) -> None:
        super().__init__(trainer.module, trainer.layout, contextlib.nullcontext)
        self._counter = counter

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], into: Gradients
    ) -> Tensor:
        self._counter.products += shares.numel()
        return super().backward(weights, batch, options, shares, names, into)


class _Trial(Counter):
    """It also keeps what is overwritten in older tensors, and notes whether the work may depend on values."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False
        self.made: set[int] = set()
        """The storages that it has filled."""
        self._overwritten: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        places = written_arguments(operator)
        if may_read_values(operator):
            is_index = operator.overloadpacket.__name__ == "index"
            self.reads_values |= not is_index or any(index.itemsize == 1 for index in tensors_in(args[1:]))
        written = [args[place] if place < len(args) else (kwargs or {}).get(name) for place, name in places]
        for tensor in tensors_in(written):
            if (memory := memory_of(tensor))[0] not in self.made and memory not in self._overwritten:
                self._overwritten[memory] = tensor.detach(), tensor.clone()
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if not (written or operator.is_view):
            self.made.update(memory_of(tensor)[0] for tensor in tensors_in([result]))
        return result

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in reversed(self._overwritten.values()):
            tensor.copy_(before)


class _Reading(TorchFunctionMode):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READERS:
            self._trial.reads_values |= any(memory_of(each)[0] in self._trial.made for each in tensors_in(args[:1]))
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _leaving_no_trace(trainer: Trainer, functions: Sequence[object]) -> Iterator[_Trial]:
    device, trial = trainer.loader.device, _Trial()
    with contextlib.ExitStack() as stack:
        stack.callback(PythonState(trainer.module, vars(trainer.task), *functions).undo)
        stack.callback(randomness.restore_all, randomness.all_states(device), device)
        stack.callback(trial.undo)
        if any(isinstance(layer, nn.RNNBase) for layer in trainer.module.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))  # Its products can't be seen.
        randomness.seed_globals(0, device)
        with trial:
            yield trial
