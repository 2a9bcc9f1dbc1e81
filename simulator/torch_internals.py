"""Every private call of torch that fedstack makes. Check this file first on a new version of torch."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _python_dispatch, _pytree

AnyBatchNorm, AnyNormWithStatistics, AnyDropout = _BatchNorm, _NormBase, _DropoutNd
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
without_function_modes = torch._C.DisableTorchFunction
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
# Of an operator.
schema_of, overload_of = operator.attrgetter("_schema"), operator.attrgetter("_overloadname")
# Of a tensor: how often it has been written to, and the tensor that it is a view of.
version_of, base_of = operator.attrgetter("_version"), operator.attrgetter("_base")
# A layer's own tables, which may be changed.
parameter_table, buffer_table = operator.attrgetter("_parameters"), operator.attrgetter("_buffers")
hook_table, pre_hook_table = operator.attrgetter("_forward_hooks"), operator.attrgetter("_forward_pre_hooks")
layer_table, unsaved_buffers = operator.attrgetter("_modules"), operator.attrgetter("_non_persistent_buffers_set")


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """In its block, `__torch_dispatch__` gets every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds. So does torch's own FlopCounterMode.


@contextlib.contextmanager
def without_modes(*kinds: type) -> Iterator[None]:
    """For a block that the innermost modes of these kinds don't see."""
    with contextlib.ExitStack() as stack:
        while isinstance(_python_dispatch._get_current_dispatch_mode(), kinds):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        while isinstance(overrides._get_current_function_mode(), kinds):
            stack.enter_context(overrides._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Libraries such as transformers ask `torch.compiler.is_compiling()`, and then take no short cut by a value."""
    was, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() >= 0


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def relist_weights(layer: Any) -> None:
    """A recurrent layer lists its weights a second time. torch-npu's LSTM never checks that list."""
    layer._flat_weights[:] = map(layer._parameters.get, layer._flat_weights_names, layer._flat_weights)


def gradient_hooks(tensor: Tensor) -> list[tuple[str, Any]]:
    """Each with the method that adds it."""
    kinds = {"register_hook": "_backward_hooks", "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks"}
    return [(how, hook) for how, table in kinds.items() for hook in (getattr(tensor, table) or {}).values()]


def hooks_of(value: Any) -> list[tuple[str, str, Any]]:
    """Those on a module's parameters, which torch's copies and pickles lose: the name, how to add it, and the hook."""
    named = value.named_parameters() if isinstance(value, nn.Module) else ()
    return [(name, *each) for name, parameter in named for each in gradient_hooks(parameter)]


def with_hooks(module: Any, hooks: list[tuple[str, str, Any]]) -> Any:
    for name, how, hook in hooks:
        getattr(module.get_parameter(name), how)(hook)
    return module
