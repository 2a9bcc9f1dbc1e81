"""Finding a convolution that goes straight into 2x2 max-pooling, as a module's `forward` runs, and fusing the two.

A convolution is put off until its result is used. An activation that never decreases may stand between the two: it
gives the same after the pooling, on a quarter of the numbers. Any other use computes the convolution as usual.

In a pass without training, large dense layers get a faster kernel too.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor as is_wrapped
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from simulator.kernels.convolution import ConvolveAndPool, Geometry

T = TypeVar("T")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_IN_PLACE = (torch.relu_, Tensor.relu_)
_RISING = (*_IN_PLACE, F.relu, torch.relu, Tensor.relu, F.leaky_relu, torch.tanh, Tensor.tanh)


class Clients(Protocol):
    """The way from what a module sees to tensors with a client axis, and back."""

    def show(self, tensor: Tensor) -> Tensor: ...

    def hide(self, stack: Tensor) -> Tensor: ...

    def is_innermost(self) -> bool:
        """Whether the module's code has begun no transform of `torch.func`."""

    def outside(self) -> contextlib.AbstractContextManager[Any]: ...


class OneClient:
    """For a pass of the bare module."""

    def show(self, tensor: Tensor) -> Tensor:
        return tensor[None]

    def hide(self, stack: Tensor) -> Tensor:
        return stack[0].contiguous()  # As torch's own result is, so that `view` works.

    def is_innermost(self) -> bool:
        return not torch._C._are_functorch_transforms_active()

    def outside(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class _PutOff(Tensor):
    """Stands for the result of a convolution and its activations. It holds no numbers itself."""

    convolution: Callable[[], Tensor]
    operands: tuple[Tensor, Tensor, Tensor | None, Geometry]
    versions: list[int]
    activations: list[Callable[[Tensor], Tensor]]
    with_gradient: bool
    result: Tensor | None

    def computed(self) -> Tensor:
        if self.result is None:
            if self.versions != _versions(self.operands):
                raise RuntimeError("a convolution's input was changed in place before its output was used")
            with torch.set_grad_enabled(self.with_gradient):
                self.result = self.activated(self.convolution())
        return self.result

    def activated(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, activation: activation(x), self.activations, x)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_computed(args), **_computed(kwargs or {}))


def _computed(values: Any) -> Any:
    return tree_map_only(_PutOff, _PutOff.computed, values)


class Fusion(TorchFunctionMode):
    def __init__(self, clients: Clients) -> None:
        super().__init__()
        self._clients = clients
        self._waiting: _PutOff | None = None
        """The result of the last call, if that was put off."""
        self.count = 0
        """Of the convolutions that it has fused."""

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self:
            found = function(*arguments)
        result: T = _computed(found)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (waiting := self._waiting) is not None:
            self._waiting = None
            if args and args[0] is waiting and waiting.with_gradient == torch.is_grad_enabled():
                if func is F.max_pool2d and _halves(*args, **kwargs):
                    return self._pooled(waiting)
                if func in _RISING and len(args) == 1 and kwargs.get("negative_slope", 0) >= 0 and "out" not in kwargs:
                    is_in_place = func in _IN_PLACE or kwargs.get("inplace")
                    self._waiting = waiting if is_in_place else _put_off(vars(waiting))
                    self._waiting.activations = [*waiting.activations, functools.partial(func, **kwargs)]
                    return self._waiting
            waiting.computed()  # Now, since this call may change what it is computed from.
        if _PutOff in types:
            args, kwargs = _computed((args, kwargs))
        if func is F.linear and not kwargs and _is_plain_and_tall(*args):
            return torch.ops.mkldnn._linear_pointwise(*(*args, None)[:3], "none", [], "")
        if func is F.conv2d and (operands := self._operands(*args, **kwargs)):
            call, versions = functools.partial(func, *args, **kwargs), _versions(operands)
            known = {"convolution": call, "operands": operands, "versions": versions, "activations": []}
            self._waiting = _put_off(known | {"with_gradient": torch.is_grad_enabled(), "result": None})
            return self._waiting
        return func(*args, **kwargs)

    def _operands(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> tuple[Any, ...] | None:
        """Those of the kernel, if it can take this convolution."""
        if not _are_float32(input, weight, bias):
            return None
        if padding == "valid" or (padding == "same" and _pair(stride) == (1, 1) and weight.shape[2:].numel() % 2):
            padding = 0 if padding == "valid" else [size // 2 for size in weight.shape[2:]]
        if isinstance(padding, str) or groups != 1 or _pair(dilation) != (1, 1):
            return None
        geometry, clients = Geometry(_pair(stride), _pair(padding)), self._clients
        fits = geometry.suits(input.shape, weight.shape) and (bias is None or bias.shape == weight.shape[:1])
        if not (fits and clients.is_innermost()):
            return None
        return clients.show(input), clients.show(weight), None if bias is None else clients.show(bias), geometry

    def _pooled(self, waiting: _PutOff) -> Tensor:
        self.count += 1
        with self._clients.outside():
            pooled = ConvolveAndPool.apply(*waiting.operands)
        result = waiting.activated(self._clients.hide(pooled))
        # An activation keeps its result for the gradient. That of a pooling may be changed in place, as by dropout.
        return result.clone() if waiting.activations and pooled.requires_grad else result


def _put_off(attributes: dict[str, Any]) -> _PutOff:
    tensor = Tensor._make_subclass(_PutOff, _NOTHING)
    vars(tensor).update(attributes)
    return tensor


_NOTHING = torch.empty(0, device="meta")


def _versions(operands: tuple[Any, ...]) -> list[int]:
    return [each._version for each in operands if isinstance(each, Tensor) and not each.is_inference()]


def _are_float32(*tensors: Tensor | None) -> bool:
    """And on the CPU, dense, of no class of a user's, and not about to be cast."""
    return not torch.is_autocast_enabled("cpu") and all(
        type(t) in (Tensor, torch.nn.Parameter) and t.dtype == torch.float32 and t.is_cpu and t.layout == torch.strided
        for t in tensors
        if t is not None
    )


def _is_plain_and_tall(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether oneDNN may stand in for a dense layer. On AMD's processors it is twice as fast as torch's choice, MKL."""
    if torch.is_grad_enabled() or not _HAS_ONEDNN or not _are_float32(x, weight, bias):
        return False
    fits = (
        x.dim() == weight.dim() == 2
        and x.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
    )
    is_tall = fits and len(x) >= 128 and weight.numel() >= 4096
    return is_tall and not any(is_wrapped(t) or not t.is_contiguous() for t in (x, weight, bias) if t is not None)


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def _halves(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    sizes = [_pair(each) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    return sizes == [(2, 2), (2, 2), (0, 0), (1, 1)] and not (ceil_mode or return_indices)
