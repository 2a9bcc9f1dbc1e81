"""From what a model returns to what a task scores: the first of several outputs, and logits for probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from simulator.torch_internals import hook_table

Ending = Literal["softmax", "sigmoid"] | None
# Steps of autograd that only move or convert numbers.
MOVES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Select", "Slice", "Clone", "ToCopy")
# The least positive float32, and the gap between 1 and the float32 below it.
TINY, GAP = 2.0**-126, 2.0**-24


def first_of(output: Any) -> Any:
    """The first of a tuple, or the `logits` of a dictionary or of a Hugging Face output."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) and output else output)


def widened(output: Tensor) -> Tensor:
    """At least float32, whatever the precision."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


@dataclass(frozen=True)
class Output:
    """As a forward hook, it makes a module return logits, unless the output is to stay whole."""

    is_whole: bool = False
    """Whether the user's own code gets it. The task then takes the logits itself."""
    endings: tuple[Ending, Ending] = (None, None)
    """What has made probabilities of it, in evaluation and in training."""
    axis: int = 1
    """Of the classes."""

    def __call__(self, module: nn.Module, inputs: object, output: Any) -> Any:
        return output if self.is_whole else self.logits(output, module.training)

    def logits(self, output: Any, is_training: bool) -> Any:
        first, ending = first_of(output), self.endings[is_training]
        if ending is None:
            return first
        logs = (first := widened(first)).clamp(min=TINY).log()
        if ending == "sigmoid":
            return logs - (1 - first).clamp(min=GAP).log()
        # The user's algorithm may have taken the logarithm already.
        return torch.where(first.amin(self.axis, keepdim=True) < 0, first, logs) if self.is_whole else logs


def hand_over(module: nn.Module, output: Output | None) -> nn.Module:
    """Give the module this hook, in place of any such that it has."""
    for key in [key for key, hook in hook_table(module).items() if isinstance(hook, Output)]:
        del hook_table(module)[key]
    if output:
        module.register_forward_hook(output)
    return module


def ending_of(output: Tensor, axis: int | None) -> Ending:
    """For an output with a gradient. Without an `axis` of classes, each number is a yes or no by itself."""
    step: Any = output.grad_fn
    while type(step).__name__.startswith(MOVES):
        step = step.next_functions[0][0]
    if type(step).__name__.startswith("Sigmoid"):
        return "sigmoid"
    has_classes = axis is not None and output.dim() > 1 and output.shape[axis] > 1
    adds_up = has_classes and bool((output >= 0).all() and ((widened(output).sum(axis) - 1).abs() < 1e-4).all())
    if adds_up or type(step).__name__.startswith("Softmax"):
        return "softmax" if has_classes else "sigmoid"
    return None
