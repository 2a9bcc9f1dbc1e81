"""Making a record: the function runs as usual, on real tensors and under autograd, while its operators are noted.

Whatever a replay would miss is refused as it happens: a value that reaches Python, a write to a tensor outside the
function, a random number from outside torch. A tensor is known by its memory, so an alias of it is the same value.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, overrides
from torch.multiprocessing.reductions import StorageWeakRef

from simulator import randomness
from simulator.record.draws import Drawing, NotRecordable
from simulator.record.graph import (
    Call,
    Record,
    Value,
    as_list,
    leaves,
    mapped,
    may_read_values,
    memory_of,
    written_arguments,
)
from simulator.record.recurrent import CELLS, unrolled
from simulator.torch_internals import (
    as_if_compiling,
    has_kernel,
    is_in_backward_pass,
    overload_of,
    schema_of,
    without_modes,
)

aten = torch.ops.aten

# On the CPU these read a tensor without calling an operator.
READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.data_ptr}
SIZES = {
    Tensor.size,
    Tensor.__len__,
    Tensor.numel,
    torch.numel,
    Tensor.stride,
    Tensor.is_contiguous,
    Tensor.is_same_size,
}
SIZES |= {Tensor.shape.__get__, Tensor.nbytes.__get__, Tensor.squeeze, torch.squeeze}  # type: ignore[attr-defined]


def record(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    device: torch.device,
    *,
    hidden: Iterable[Tensor] = (),
    keeps_lstm: bool = False,
) -> Record:
    """Of `function(*inputs)`, which may write to the inputs. No generator has moved afterwards.

    If it fills a cache, it is called again, so that the record doesn't depend on whether the cache was full.
    It must not reach the `hidden` tensors' memory.
    With `keeps_lstm`, a plain LSTM stays the CPU's fused operator, which takes one client.
    """
    with unrecorded():
        before = randomness.all_states(device)
        # Each is kept, so that no other storage gets its number.
        storages = {memory_of(tensor)[0]: tensor.untyped_storage() for tensor in hidden}
        for _ in range(2):
            recorder = _Recorder(inputs, device, set(storages))
            try:
                with as_if_compiling(), _Functions(recorder, keeps_lstm), recorder:
                    outputs = function(*inputs)
                if randomness.global_states(with_torch=False)[:2] != before[0][:2]:
                    raise NotRecordable("it draws random numbers outside torch")
            finally:
                randomness.restore_all(before, device)
            graph = recorder.graph.giving([recorder.value_of(output) for output in outputs])
            if not recorder.has_filled_a_cache(graph.outputs):
                break
    if any(value.storage in storages for value in graph.constants):
        raise NotRecordable("it keeps a view of a weight, which is not one of its parameters or buffers")
    return graph


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """For a block that is no part of any record under way."""
    return without_modes(Drawing, _Functions)


class _Recorder(Drawing):
    def __init__(
        self,
        inputs: Sequence[Tensor],
        device: torch.device,
        hidden: set[int],
    ) -> None:
        super().__init__()
        self._device = device
        self._values: dict[Hashable, Value] = {}
        self._own: dict[int, StorageWeakRef] = {}
        """The storages of the inputs and the results. A weak reference keeps each one's number from being reused."""
        self.graph = Record(list(map(self._new_value, inputs)), [], [])
        self._varying = {*self._own, *hidden}
        """Those that depend on an input or a draw."""
        self._draws: dict[bytes, Tensor | None] = {self._generator_state(): None}
        """What has been drawn at each state that the generator has reached."""

    def value_of(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotRecordable("it uses a sparse or nested tensor")
        if (memory := memory_of(tensor)) not in self._values:
            if memory[0] in self._own:
                raise NotRecordable("it reaches a tensor's memory by a way that torch doesn't see")
            self._values[memory] = _described(tensor, tensor.detach(), memory)
        return self._values[memory]

    def has_filled_a_cache(self, outputs: list[Value]) -> bool:
        """Whether a tensor that it has made from no input is still kept somewhere."""
        fixed = self._own.keys() - self._varying - {value.storage for value in outputs}
        return not all(self._own[storage].expired() for storage in fixed)

    def check_reading(self, tensors: Iterable[Tensor], how: str) -> None:
        if any(memory_of(tensor)[0] in self._varying for tensor in tensors):
            raise NotRecordable(f"it needs a tensor's values in Python or for a shape, in {how}")

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """A pass that rewinds the generator, as activation checkpointing does, gets the same tensor again."""
        if device.type != self._device.type:
            raise NotRecordable("it draws random numbers on the host")
        state = self._generator_state()
        drawn, earlier = torch.rand(shape, device=device), self._draws.get(state)
        if state not in self._draws or (earlier is not None and earlier.shape != drawn.shape):
            raise NotRecordable("it sets the state of torch's generator")
        if earlier is None:
            self.graph.calls.append(
                Call(aten.rand.default, [list(shape)], {"device": device}, [self._new_value(drawn)])
            )
            self._varying.add(memory_of(drawn)[0])
            self._draws[state] = earlier = drawn
            self._draws.setdefault(self._generator_state(), None)
        return earlier

    def perform(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "profiler" or (operator is aten.detach.default and type(args[0]) in _PLAIN):
            return operator(*args, **kwargs)
        if replacement := _replacement(operator):
            with self:
                if (result := replacement(*args, **kwargs)) is not NotImplemented:
                    return result
        if operator is aten.lift_fresh.default:
            return self._literal(args[0])
        call = Call(
            _SAME.get(operator, operator),
            [mapped(Tensor, self.value_of, arg) for arg in args],
            {key: mapped(Tensor, self.value_of, arg) for key, arg in kwargs.items()},
            [],
        )
        written = self._checked(call, args, kwargs)
        result = operator(*args, **kwargs)
        results = [each if isinstance(each, Tensor) else None for each in as_list(result)]
        if any(each is not None and each.layout != torch.strided for each in results):
            raise NotRecordable("it uses a sparse tensor")
        is_known = [each is None or memory_of(each) in self._values for each in results]
        if call.writes or not all(is_known):
            is_view = call.operator.is_view and call.inputs[0].storage not in self._own
            call.outputs = [
                None if known else self._new_value(each, not is_view)  # type: ignore[arg-type]
                for each, known in zip(results, is_known, strict=True)
            ]
            self.graph.calls.append(call)
            if any(value.storage in self._varying for value in call.inputs):
                self._varying.update(value.storage for value in (*written, *call.outputs) if value)
        return result

    def _checked(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
        """The values that the call is about to change."""
        operator = call.operator
        if operator.namespace not in ("aten", "fedstack") or call.name in ("set_", "resize_", "resize_as_"):
            raise NotRecordable(f"it calls {operator.name()}, which a record can't follow")
        if may_read_values(operator) and (
            call.name != "index" or any(each.dtype.itemsize == 1 for each in call.inputs[1:])
        ):
            read = [each for each in leaves([*args, *kwargs.values()]) if isinstance(each, Tensor)]
            read = [each for each in read[1:] if each.itemsize == 1] if call.name == "index" else read
            self.check_reading(read, "item" if call.name == "_local_scalar_dense" else call.name)
        if not schema_of(operator).is_mutable:
            return []
        if torch.Tag.inplace_view in operator.tags:  # It changes only a shape, so its result is a new value.
            call.operator = getattr(getattr(aten, call.name[:-1]), overload_of(operator))
            return []
        given, call.writes = call.named(), True
        written = [each for each in leaves([given[name] for _, name in written_arguments(operator)]) if each]
        if any(value.storage not in self._own for value in written):
            raise NotRecordable(f"it changes a tensor that is not the model's, in {call.name}")
        return written

    def _literal(self, tensor: Tensor) -> Tensor:
        """A tensor that is made from Python's numbers is known by those. Each run gets a copy, which it may change."""
        numbers = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        constant = _described(copy := tensor.clone(), copy, (tuple(tensor.shape), tensor.dtype, numbers))
        self.graph.calls.append(Call(aten.clone.default, [constant], {}, [self._new_value(copy := tensor.clone())]))
        return copy

    def _new_value(self, tensor: Tensor, is_own: bool = True) -> Value:
        value = self._values[memory_of(tensor)] = _described(tensor)
        if is_own and value.storage not in self._own:
            self._own[value.storage] = StorageWeakRef(tensor.untyped_storage())
        return value

    def _generator_state(self) -> bytes:
        return randomness.torch_state(self._device)


class _Functions(overrides.TorchFunctionMode):
    """What can be seen, or is best changed, before it reaches torch's operators."""

    def __init__(self, recorder: _Recorder, keeps_lstm: bool) -> None:
        super().__init__()
        self._recorder, self._keeps_lstm = recorder, keeps_lstm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_backward_pass():
            self._recorder.graph.has_own_backward = True
        if func in SIZES:
            self._recorder.graph.sizes_seen.append(args[0].shape if args else kwargs["input"].shape)
        elif func in READERS:
            self._recorder.check_reading(args[:1], func.__name__.strip("_"))
        elif func in CELLS:
            return unrolled(func, self._keeps_lstm, *args)
        elif func is F.one_hot and (classes := (*args, kwargs.get("num_classes", -1))[1]) > 0:
            return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()  # Torch's reads values.
        elif func in (F.batch_norm, F.instance_norm, torch.batch_norm) and not args[0].is_cpu:
            with torch.backends.cudnn.flags(enabled=False):  # cuDNN's operator changes the statistics unannounced.
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *numbers: float) -> Any:
    """This operator changes the running statistics without declaring it."""
    if mean is None or not training:
        return NotImplemented
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional.default(
        x, weight, bias, mean, variance, training, *numbers
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


_PLAIN = Tensor, torch.nn.Parameter  # A detached one is the same memory, and so the same value.
# These give views without declaring it.
_SAME = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


@functools.cache
def _replacement(operator: Any) -> Any:
    """What to record in its place, if anything. Inside a replacement, a composite operator arrives whole."""
    if operator is aten.native_batch_norm.default:
        return _batch_norm
    has = functools.partial(has_kernel, operator.name())
    return has("CompositeImplicitAutograd") and not has("CPU") and operator.decompose


def _described(tensor: Tensor, constant: Tensor | None = None, identity: Hashable = None) -> Value:
    storage, offset, shape, stride, dtype = memory_of(tensor)
    size = tensor.untyped_storage().nbytes()
    return Value(tuple(shape), stride, offset, dtype, tensor.device, storage, size, constant, identity)
