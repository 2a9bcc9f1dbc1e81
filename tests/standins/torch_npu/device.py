"""Tensors on the pretend device, and what they refuse."""

import pretend_streams
import torch
from pretend_streams import leaves_of, map_tensors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("npu", backend_module=npu)
# Autograd has a thread for the first device only.
torch.autograd.set_multithreading_enabled(False)
torch.Tensor.pin_memory = torch.Tensor.clone

MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}
# torch-npu's tables mark these as possibly falling back to the CPU.
FALLING_BACK = {aten.neg_, aten.clamp_, aten.scatter_, aten.scatter_reduce, aten.cummax, aten.copysign}
FALLING_BACK |= {aten._fused_sgd_, aten._fused_adam_, aten._fused_adamw_}
PUTTING = {aten.index_put, aten.index_put_, aten._index_put_impl_}
# A 910A rounds these arguments of its matrix products to float16, whatever their dtype.
FACTORS = dict.fromkeys([aten.mm, aten.bmm, aten.mv, aten.convolution], (0, 1))
FACTORS |= {aten.addmm: (1, 2), aten.baddbmm: (1, 2), aten.baddbmm_: (1, 2), aten.convolution_backward: (0, 1, 2)}
# torch-npu 2.9 replaces the LSTM's `forward` with one that doesn't look for swapped weights.
torch.nn.LSTM._update_flat_weights = lambda self: None
_compiled = set()


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("float64 on the npu")
        if host.dtype == torch.bfloat16 and npu.CHIP == "910A":
            raise TypeError("bfloat16 on a 910A")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        with torch.inference_mode(host.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=f"npu:{npu.current_device()}", **layout)
        self.host = host
        return self

    def __repr__(self):
        return f"npu({self.host})"

    def __reduce_ex__(self, protocol):
        raise TypeError("an npu tensor was pickled")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch._C.TensorBase.data.__set__(self, value)
        self.host = value.host

    def tolist(self):
        pretend_streams.synchronize()
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, *args, **(kwargs or {}))


def run(func, *args, **kwargs):
    leaves = leaves_of((args, kwargs))
    tensors, operator = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], func.overloadpacket
    target = kwargs.get("device")
    if target is not None and target.type == "npu" and target.index not in (None, npu.current_device()):
        raise RuntimeError(f"{func}: {target} is not this process's device")
    if operator not in MAY_MIX and any(not isinstance(tensor, NpuTensor) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{func}: cpu and npu tensors mixed")
    if operator in FALLING_BACK or (operator is aten.index_select and args[0].dtype == torch.uint8):
        raise RuntimeError(f"{func} is not documented to run on the npu")
    if operator is aten.topk and not kwargs.get("sorted", all(args[4:])):
        raise RuntimeError("topk(sorted=False) is not documented to run on the npu")
    if operator in PUTTING and args[0].dtype != torch.int64:
        raise RuntimeError(f"{func} is documented only for int64 on the npu")
    if npu.state.deterministic is None:
        npu.state.deterministic = torch.are_deterministic_algorithms_enabled()
    if torch.are_deterministic_algorithms_enabled() and not npu.state.deterministic:
        raise RuntimeError(f"{func} would not be deterministic: only a process's first setting counts")
    if npu.state.compiles:
        _compiled.add((func, *(tensor.shape for tensor in tensors)))
        pretend_streams.counts["compiled"] = len(_compiled)
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{func}: a cpu generator on the npu")
    if torch.channels_last in (kwargs.get("memory_format"),):
        raise RuntimeError(f"{func}: channels_last on the npu")

    is_transfer = (target is not None and target.type == "cpu") or (
        operator is aten.copy_ and isinstance(args[0], NpuTensor) != isinstance(args[1], NpuTensor) and args[1].dim()
    )
    is_queued = kwargs.get("non_blocking") or (operator is aten.copy_ and any(args[2:]))
    if pretend_streams.is_reading(func, args) or (is_transfer and not is_queued):
        pretend_streams.synchronize()
    pretend_streams.counts["launches"] += not pretend_streams.state.is_replaying
    if is_transfer and is_queued and operator is aten._to_copy:
        return pretend_streams.download(args[0].host)

    given = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors}
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = map_tensors(lambda leaf: leaf.host if isinstance(leaf, NpuTensor) else leaf, (args, kwargs))
    if npu.CHIP == "910A" and operator in FACTORS:
        args = [_rounded(each) if place in FACTORS[operator] else each for place, each in enumerate(args)]
    result = func(*args, **kwargs)
    if target is not None and target.type == "cpu":
        return result

    def wrap(leaf):
        if npu.CHIP == "910A" and leaf.dtype == torch.float16 and "empty" not in str(func):
            _saturate(leaf)
        return given[id(leaf)] if id(leaf) in given else NpuTensor(leaf)

    return map_tensors(wrap, result)


def _rounded(host):
    _saturate(half := host.to(torch.float16, copy=True))
    return half.to(host.dtype)


def _saturate(host):
    """A 910A makes no infinity or NaN; it sets a flag."""
    if not host.isfinite().all():
        npu.state.overflowed = True
        host.nan_to_num_()


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` comes here, with Python's dispatch off."""
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if gates.dtype != torch.float32:
        raise RuntimeError("an LSTM is documented only for float32 on the npu")
    admit, forget, candidate, show = (gates if input_bias is None else gates + input_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates.detach()


def _casting(operator, dtype):
    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            to = dtype or torch.get_autocast_dtype("npu")
            args = [x.to(to) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
            return operator(*args, **kwargs)

    return kernel


_kernels, _everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.randperm.default, aten.eye.default,
                aten.arange.default, aten.arange.start, aten.arange.start_step):  # fmt: skip
    _kernels.impl(factory, lambda *args, _op=factory, **kwargs: run(_op, *args, **kwargs), "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for product in (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.baddbmm, aten.conv2d):
    _kernels.impl(product.default, _casting(product.default, None), "AutocastPrivateUse1")
_kernels.impl(
    aten.cross_entropy_loss.default, _casting(aten.cross_entropy_loss.default, torch.float32), "AutocastPrivateUse1"
)
