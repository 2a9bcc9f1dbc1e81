"""Streams, events, generators and graphs with CUDA's rules, for a pretend device that computes on the CPU.

A capture records operators and changes no tensor. A replay runs them again on the very same memory, so Python's numbers
and branches are frozen. Reading a value, or copying from the host, spoils a capture.
"""

import collections
import contextlib
import time
import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount}

counts = collections.Counter()
"""Of `waits`, `launches`, `captures` and `replays`."""
state = types.SimpleNamespace(current=None, forked=set(), downloads=[], fault=None, is_replaying=False)
"""`fault` makes the device misbehave: in `capture`, in `replay`, or by giving a `wrong` result."""


def leaves_of(tree):
    """Of an operator's arguments or results. This runs for every operator, where torch's pytree takes much longer."""
    if not isinstance(tree, (tuple, list, dict)):
        return [tree]
    return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(branch)]


def map_tensors(function, tree):
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if isinstance(tree, (tuple, list)):
        return type(tree)([map_tensors(function, branch) for branch in tree])
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def is_reading(operator, args):
    by_mask = operator.overloadpacket is aten.index and any(i is not None and i.dtype == torch.bool for i in args[1])
    return by_mask or operator.overloadpacket in READING


def spoilt(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 77)


def download(host):
    """A copy that holds rubbish until the host has waited."""
    assert state.current or not state.forked, "the main stream reads while another may still be writing"
    state.downloads.append((copy := spoilt(torch.empty(host.shape, dtype=host.dtype)), host.detach().clone()))
    return copy


def synchronize(device=None):
    counts["waits"] += 1
    while state.downloads:
        copy, values = state.downloads.pop()
        copy.copy_(values)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self._time, self._waits = time.perf_counter(), counts["waits"]

    def query(self):
        return counts["waits"] > self._waits

    def synchronize(self):
        synchronize()

    def elapsed_time(self, later):
        assert self.query() and later.query(), "an event has not been reached"
        return (later._time - self._time) * 1000


class Stream:
    def wait_stream(self, other):
        state.forked.add(self) if other is MAIN else state.forked.discard(other)


MAIN = Stream()


def current_stream():
    return state.current or MAIN


@contextlib.contextmanager
def stream(chosen):
    assert chosen in state.forked, "a stream is used before it has waited for the main one"
    outer, state.current = state.current, chosen
    try:
        yield
    finally:
        state.current = outer


class _Generator:
    """A generator whose state can be swapped for another."""

    source = torch.default_generator
    """What the device's operators draw from."""

    def __init__(self):
        self.own = self.clone_state()

    def clone_state(self):
        return types.SimpleNamespace(values=self.get_state(), is_capturing=False)

    def graphsafe_get_state(self):
        return self.own

    def graphsafe_set_state(self, new):
        assert not new.is_capturing, "offset increment outside graph capture"
        self.own.values, self.own = self.get_state(), new
        self.source.set_state(new.values)

    def get_state(self):
        return self.source.get_state()

    def set_state(self, values):
        self.source.set_state(values)


GENERATOR = _Generator()
default_generators = collections.defaultdict(lambda: GENERATOR)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.older, self.is_spoilt = [], {}, [], False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def refuse(self, what):
        self.is_spoilt = True
        raise RuntimeError(f"{what}: operation not permitted when stream is capturing")

    def check(self, operator, args):
        if is_reading(operator, args) or (operator.overloadpacket is aten.lift_fresh and args[0].dim()):
            self.refuse(operator)

    def frozen(self, tensor):
        """What a replay is given in its place."""
        return tensor.detach()

    def is_on_device(self, tensor):
        return True

    def modes(self):
        return [self, _NoReading(self)]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.check(operator, args)
        given = list(filter(self.is_on_device, _tensors((args, kwargs))))
        for tensor in given:
            if id(tensor) not in self.seen and 0 not in tensor.stride():
                self.older.append((tensor.detach(), tensor.detach().clone()))
            self.seen[id(tensor)] = tensor
        frozen = map_tensors(self.frozen, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        made = list(filter(self.is_on_device, _tensors(result)))
        self.seen |= {id(tensor): tensor for tensor in made}
        if (given or made) and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            is_new = not any(returned.alias_info for returned in operator._schema.returns)
            self.calls.append((operator, *frozen, [tensor.detach() for tensor in made] if is_new else []))
        return result


class _NoReading(TorchFunctionMode):
    """On the CPU these call no operator."""

    def __init__(self, recorder):
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__):
            self._recorder.refuse(function.__name__)
        return function(*args, **(kwargs or {}))


class Graph:
    recorder_class = Recorder

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert state.current is not None, "graphs must be captured on a non-default stream"
        self._owner = state.current, GENERATOR.own
        assert pool in (None, self._owner[0]), "graphs that may run at the same time share their memory"
        GENERATOR.own.is_capturing, self._draws = True, GENERATOR.get_state()
        self._recorder, self._modes = self.recorder_class(), contextlib.ExitStack()
        for mode in self._recorder.modes():
            self._modes.enter_context(mode)

    @torch.no_grad()
    def capture_end(self):
        self._modes.close()
        self._spoil_temporaries()
        for tensor, old in reversed(self._recorder.older):
            if not torch.equal(tensor, old):
                tensor.copy_(old)
        GENERATOR.source.set_state(self._draws)
        if self._recorder.is_spoilt or state.fault == "capture":
            raise RuntimeError("operation failed due to a previous error during capture")
        GENERATOR.own.is_capturing = False
        counts["captures"] += 1

    def pool(self):
        return self._owner[0]

    def replay(self):
        assert self._owner[0] is state.current and self._owner[1] is GENERATOR.own, "replayed on another lane"
        if state.fault == "replay":
            raise RuntimeError("the graph can't be launched")
        counts.update(["replays", "launches"])
        state.is_replaying, calls = True, self._recorder.calls
        try:
            for operator, args, kwargs, outputs in calls[: -len(calls) // 4] if state.fault == "wrong" else calls:
                for output, value in zip(outputs, _tensors(operator(*args, **kwargs)), strict=False):
                    output.copy_(value)
        finally:
            state.is_replaying = False

    def _spoil_temporaries(self):
        for *_, outputs in self._recorder.calls:
            for output in outputs:
                spoilt(output)


def _tensors(tree):
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


CUDAGraph = NPUGraph = Graph
