"""Records of the user's module at work, and the check that one stands for every call."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from simulator.engine.step.passes import EagerPasses
from simulator.record.draws import NotRecordable
from simulator.record.graph import Record
from simulator.record.python_state import PythonState
from simulator.record.recorder import record


@dataclass(frozen=True)
class Tracer:
    eager: EagerPasses
    device: torch.device
    keeps_lstm: bool
    kernels: bool
    others: tuple[object, ...] = ()
    """The user's objects that every pass may call, besides the module."""

    def python_state(self, *functions: object) -> PythonState:
        return PythonState(self.eager.module, *self.others, *functions)

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Record:
        with self.plain_layers():
            return record(
                function, inputs, self.device, hidden=self.eager.layout.held().values(), keeps_lstm=self.keeps_lstm
            )

    def signature(self, trace: Callable[[], str], functions: Sequence[object], known: Container[str] = ()) -> str:
        """What `trace` gives, which records the `functions` at work. A refusal leaves Python's values as they were.

        Unless it is `known`, a second call must give the same, and change nothing. The first may set things up.
        """
        before = self.python_state(*functions)
        try:
            if (first := trace()) not in known:
                with self.unchanging(*functions):
                    second = trace()
                if second != first:
                    raise NotRecordable("it computes something else at each call, from state that it keeps in Python")
        except NotRecordable:
            before.undo()
            raise
        return first

    @contextlib.contextmanager
    def unchanging(self, *functions: object) -> Iterator[None]:
        state = self.python_state(*functions)
        yield
        if changed := state.undo():
            raise NotRecordable(f"it changes the Python value {changed}")

    @contextlib.contextmanager
    def plain_layers(self) -> Iterator[None]:
        """An accelerator's fused attention draws in its kernel, and cuDNN would move a recurrent layer's weights."""
        with contextlib.ExitStack() as stack:
            if self.device.type != "cpu":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                for layer in self.eager.module.modules():
                    if isinstance(layer, nn.RNNBase) and "flatten_parameters" not in vars(layer):
                        vars(layer)["flatten_parameters"] = lambda: None
                        stack.callback(vars(layer).pop, "flatten_parameters")
            yield
