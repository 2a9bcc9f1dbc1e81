"""`apex.amp`. As in the real one, O1 stays on for the whole process, and O2's master weights are made on first use."""

import contextlib
import types

import pretend_streams
import torch
from torch import nn
from torch_npu import optim

_handles = []
"""One for each time that torch was patched. Any that is active casts, and only the last can be switched."""


def init(enabled=True, loss_scale="dynamic", enable_caching=True, verbose=False, allow_banned=False):
    handle, linear = types.SimpleNamespace(is_active=False, cached=set()), nn.functional.linear

    def caching_linear(input, weight, bias=None):
        """Apex looks for a cached cast's source where today's autograd no longer keeps it."""
        if handle.is_active and enable_caching and isinstance(weight, nn.Parameter) and weight.requires_grad:
            if id(weight) in handle.cached and torch.is_grad_enabled():
                raise IndexError("tuple index out of range")
            handle.cached.add(id(weight))
        return linear(input, weight, bias)

    nn.functional.linear = caching_linear
    _handles.append(handle)
    pretend_streams.counts["patches"] = len(_handles)
    torch.set_autocast_dtype("npu", torch.float16)
    torch.set_autocast_cache_enabled(False)
    _switch(True)
    return handle


def _switch(on):
    _handles[-1].is_active = on
    torch.set_autocast_enabled("npu", any(handle.is_active for handle in _handles))


def initialize(
    models, optimizers=None, enabled=True, opt_level="O1", *, patch_torch_functions=None, loss_scale=None, verbosity=1
):
    if opt_level not in ("O0", "O1", "O2"):
        raise RuntimeError(f"Unexpected optimization level {opt_level}")
    if isinstance(models, nn.parallel.DistributedDataParallel):
        raise RuntimeError("Parallel wrappers should only be applied after amp.initialize")
    if any(p.device.type != "npu" or p.dtype != torch.float32 for p in models.parameters()):
        raise RuntimeError("the model must be on the device and in float32")
    if hasattr(optimizers, "_amp_stash") or type(optimizers).__module__ == optim.__name__:
        raise RuntimeError("this optimizer can't be passed through amp.initialize")
    if loss_scale in (None, "dynamic") and opt_level != "O0":
        raise RuntimeError("on a 910A the dynamic scaler all-reduces at every step")
    stash = optimizers._amp_stash = types.SimpleNamespace(opt_level=opt_level, scale=float(loss_scale or 1), pairs=None)
    stash.param_states_are_combined_by_group = False
    if opt_level == "O1" and patch_torch_functions is not False:
        init()
        optimizers.step = disable_casts()(optimizers.step)  # So each step ends with the casts on.
    if opt_level == "O2":
        _halve(models)
        _add_masters(optimizers)
    return models, optimizers


def _halve(model):
    for layer in model.modules():
        if not isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.half()
    forward = model.forward

    def cast(values, to):
        if isinstance(values, tuple):
            return tuple(cast(value, to) for value in values)
        return values.to(to) if values.is_floating_point() else values

    model.forward = lambda *inputs: cast(forward(*cast(inputs, torch.float16)), torch.float32)


def _pairs(optimizer):
    stash = optimizer._amp_stash
    if stash.pairs is None:
        stash.pairs = []
        for group in optimizer.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.dtype == torch.float16:
                    group["params"][place] = parameter.detach().float().requires_grad_()
                stash.pairs.append((parameter, group["params"][place]))
    return stash.pairs


def _add_masters(optimizer):
    step = optimizer.step

    def zero_grad():
        for tensor in (tensor for pair in _pairs(optimizer) for tensor in pair):
            if tensor.grad is not None:
                tensor.grad.zero_()

    @torch.no_grad()
    def step_and_copy():
        step()
        for parameter, master in _pairs(optimizer):
            parameter.copy_(master)

    optimizer.zero_grad, optimizer.step = zero_grad, step_and_copy


@contextlib.contextmanager
def scale_loss(loss, optimizers, loss_id=0, model=None, delay_unscale=False, delay_overflow_check=False):
    scale = optimizers._amp_stash.scale
    yield loss.float() * scale
    for handle in _handles[-1:]:
        handle.cached.clear()
    for parameter, master in () if delay_unscale else _pairs(optimizers):
        if parameter.grad is not None:
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            master.grad.copy_(parameter.grad.float() / scale)


def master_params(optimizer):
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@contextlib.contextmanager
def disable_casts():
    if not _handles:
        raise AttributeError("'AmpState' object has no attribute 'handle'")
    _switch(False)
    yield
    _switch(True)
