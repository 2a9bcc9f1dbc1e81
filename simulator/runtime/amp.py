"""The calls into a module and its torch optimiser that differ between native precision and Apex."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simulator.errors import refusing
from simulator.runtime.platforms import OPTIMIZERS, platform_of
from simulator.torch_internals import tree_map_only


@dataclass(frozen=True)
class OptimizerSpec:
    """How to make an optimiser."""

    name: str
    fused: bool
    options: dict[str, Any]
    groups: Sequence[tuple[Sequence[str], float]]
    """The names of parameters, and their weight decay."""

    def make(self, kind: Callable[..., torch.optim.Optimizer], module: nn.Module) -> torch.optim.Optimizer:
        named = dict(module.named_parameters())
        groups = [{"params": [named[name] for name in names], "weight_decay": decay} for names, decay in self.groups]
        return kind(groups, **self.options)

    @property
    def names(self) -> list[str]:
        return [name for names, _ in self.groups for name in names]


class NativeTraining:
    """The module itself, under autocast if there is a `dtype`.

    Fused NPU optimisers move parameters and gradients into buffers of their own, so change both in place only.
    """

    scale = 1.0
    """A loss scale that `backward` applies and takes out again by itself."""

    def __init__(self, module: nn.Module, spec: OptimizerSpec, device: torch.device, dtype: torch.dtype | None) -> None:
        self.module, self._spec, self._device, self._dtype = module, spec, device, dtype
        named = dict(module.named_parameters())
        self.masters: dict[str, Tensor] = {name: named[name] for name in spec.names}
        """The float32 parameters that the optimiser changes, and whose `grad` it reads."""

    def fresh_optimizer(self) -> torch.optim.Optimizer:
        """Keep the last one alive during this call."""
        self.module.zero_grad()
        platform = platform_of(self._device)
        if self._spec.fused and platform.fusing_moves_parameters:
            # The parameters may lie in that one's buffers, which they don't keep from being freed.
            # Elsewhere they must stay where they are: cuDNN needs a recurrent layer's in one block.
            for master in self.masters.values():
                master.data = master.data.clone()
        return self._spec.make(platform.optimizer(self._spec.name, self._spec.fused), self.module)

    def forward(self) -> AbstractContextManager[Any]:
        return forward_pass(self.module, self._device, self._dtype)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. They are whole after the `last` batch of a step."""
        loss.backward(inputs=list(self.masters.values()))


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextlib.contextmanager
def forward_pass(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """For a call of the module on its own kernels, under autocast if there is a `dtype`."""
    with autocast(device, dtype), supported_rnns(module, device, dtype) if dtype else contextlib.nullcontext():
        yield


class _ApexCasts:
    """Apex O1's patches of torch's own functions, made once for the process and active only in `on`.

    `amp.initialize` would add a layer of them at each call, and switch them on after every step: for aggregation,
    evaluation and later jobs too. It would also cache the casts, which fails for a weight that a pass uses twice.
    """

    def __init__(self, amp: Any) -> None:
        amp.init(loss_scale=1.0, enable_caching=False)
        self._amp, self._off = amp, contextlib.ExitStack()
        self._off.enter_context(amp.disable_casts())

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self._off.close()
        try:
            yield
        finally:
            self._off.enter_context(self._amp.disable_casts())


_apex_casts = functools.cache(_ApexCasts)


class ApexTraining(NativeTraining):
    """A copy of the module under `apex.amp`, which converts it for good and is tied to one optimiser.

    Apex is always given a static scale. Its dynamic one is shared by all clients, and on a 910A all-reduces at every
    step, which would deadlock ranks that take different numbers of steps.
    """

    def __init__(
        self, module: nn.Module, spec: OptimizerSpec, device: torch.device, opt_level: str, scale: float
    ) -> None:
        self._amp, self.scale, self._device = load_amp(opt_level), scale, device
        frozen = {id(p): p for p in module.parameters() if not p.requires_grad and opt_level != "O2"}
        module = copy.deepcopy(module, frozen)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in spec.names)
        if spec.fused and device.type == "npu":
            kind = getattr(importlib.import_module("apex.optimizers"), f"NpuFused{OPTIMIZERS[spec.name]}")
        else:
            kind = platform_of(device).optimizer(spec.name, spec.fused)
        options = {"opt_level": opt_level, "loss_scale": scale, "patch_torch_functions": False, "verbosity": 0}
        self.module, self._optimizer = self._amp.initialize(module, spec.make(kind, module), **options)
        self._optimizer.zero_grad()  # O2 makes its master weights on first use.
        self.masters = dict(zip(spec.names, self._amp.master_params(self._optimizer), strict=True))
        self._casts = _apex_casts(self._amp).on if opt_level == "O1" else contextlib.nullcontext

    def fresh_optimizer(self) -> torch.optim.Optimizer:
        self._optimizer.state.clear()
        # Ascend's fused optimisers keep their state a second time, in flat buffers, until told to gather it again.
        if hasattr(stash := getattr(self._optimizer, "_amp_stash", None), "param_states_are_combined_by_group"):
            stash.param_states_are_combined_by_group = False  # type: ignore[union-attr]
        return self._optimizer

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with self._casts(), supported_rnns(self.module, self._device, torch.float16):
            yield

    def backward(self, loss: Tensor, last: bool) -> None:
        with self._amp.scale_loss(loss, self._optimizer, delay_unscale=not last) as scaled:
            scaled.backward()


def load_amp(opt_level: str) -> Any:
    advice = "Only Ascend's fork has it, and NVIDIA's Apex up to 25.05. "
    advice += f"For {opt_level}, the native setting is {native_setting(opt_level)}"
    with refusing("precision=apex: apex.amp doesn't load", ImportError, OSError, RuntimeError, advice=advice):
        return importlib.import_module("apex.amp")


def native_setting(opt_level: str) -> str:
    return "precision=fp32" if opt_level == "O0" else "precision=fp16"


@contextlib.contextmanager
def supported_rnns(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """For a forward pass of `module` that is otherwise in `dtype`."""
    with contextlib.ExitStack() as stack:
        if modes := platform_of(device).float32_rnns(dtype):
            layers = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase) and layer.mode in modes]
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(_like_its_weights))
            if layers:
                stack.enter_context(_InFloat32(modes))
        yield


def _like_its_weights(layer: nn.Module, inputs: Any) -> Any:
    """Outside autocast, as under Apex O1, the layer refuses any other input."""
    return _cast(inputs, next(layer.parameters()).dtype)


class _InFloat32(TorchFunctionMode):
    def __init__(self, modes: tuple[str, ...]) -> None:
        super().__init__()
        self._functions = [getattr(torch, mode.lower()) for mode in modes]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._functions:
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return _cast(func(*_cast(args, torch.float32)), args[0].dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)
