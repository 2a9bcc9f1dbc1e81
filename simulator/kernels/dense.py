"""The local steps of a chain of dense layers, by dense.c. The structures here mirror those in it."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from simulator.kernels.library import call

ACTIVATIONS = (None, "relu", "tanh", "sigmoid")
_ROWS, _COLUMNS = 8, 16  # Whole tiles, at any width of vector.


@dataclass(frozen=True)
class Parameter:
    """Its tensors are float32 and lead with a client axis, which may be an expanded one."""

    start: Tensor
    trained: Tensor
    """Contiguous. It is filled in for each client that takes a step."""
    is_trained: bool
    decay: float
    offset: Tensor | None
    """The step's gradient is the loss's, plus decay times the parameter, plus this."""


@dataclass(frozen=True)
class Layer:
    weight: Parameter
    bias: Parameter | None
    activation: str | None


class Settings(ctypes.Structure):
    _fields_ = (("lr", c_double), ("momentum", c_double), ("label_smoothing", c_double), ("nesterov", c_int64))


class _Parameter(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "columns", "is_trained")),
        *((name, c_void_p) for name in ("start", "offset")),
        *((name, c_int64) for name in ("start_step", "offset_step")),
        *((name, c_void_p) for name in ("trained", "now", "velocity", "offset_now")),
        ("decay", c_double),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, _Parameter) for name in ("weight", "bias")),
        ("activation", c_int64),
        *((name, c_void_p) for name in ("input", "output", "of_output")),
    )


class DenseTraining:
    """One fit, on batches of at most `width` samples."""

    def __init__(self, layers: Sequence[Layer], settings: Settings, width: int) -> None:
        self._settings, self._width, self._features = settings, width, layers[0].weight.start.shape[2]
        self._kept: list[Tensor] = []
        self._layers, below = (_Layer * len(layers))(), self._zeros(width, self._features)
        for place, layer in enumerate(layers):
            weight, bias = self._for_c(layer.weight), self._for_c(layer.bias) if layer.bias else _Parameter()
            output, of_output = (self._zeros(width, weight.rows) for _ in range(2))
            self._layers[place] = _Layer(weight, bias, ACTIVATIONS.index(layer.activation), below, output, of_output)
            below = output

    def take(self, steps: Tensor, x: Tensor, labels: Tensor, shares: Tensor, losses: Tensor) -> None:
        """The next S steps, which come client by client. Each sample's loss goes to the contiguous `losses` [S, width].

        `steps` [S, 4] has each one's client, its number of samples, and whether it is that client's first and last.
        """
        x = x.float().reshape(len(steps), self._width, self._features).contiguous()
        batches = x, labels.long().contiguous(), shares.float().contiguous(), losses
        call("train_dense", self._layers, len(self._layers), self._settings, steps, len(steps), self._width, *batches)

    def _for_c(self, parameter: Parameter) -> _Parameter:
        rows, columns = (1, *parameter.start.shape[1:])[-2:]
        (start, start_step), (offset, offset_step) = map(self._by_client, (parameter.start, parameter.offset))
        own = [self._zeros(rows, columns) if needed else None for needed in (True, self._settings.momentum, offset)]
        given = start, offset, start_step, offset_step, parameter.trained.data_ptr()
        return _Parameter(rows, columns, parameter.is_trained, *given, *own, parameter.decay)

    def _by_client(self, stack: Tensor | None) -> tuple[int | None, int]:
        """The address of the first client's numbers, and how many further on the next one's are."""
        if stack is None:
            return None, 0
        self._kept.append((stack if stack.stride(0) else stack[0]).float().contiguous())
        return self._kept[-1].data_ptr(), stack.shape[1:].numel() if stack.stride(0) else 0

    def _zeros(self, rows: int, columns: int) -> int:
        self._kept.append(torch.zeros(rows + -rows % _ROWS, columns + -columns % _COLUMNS, dtype=torch.float32))
        return self._kept[-1].data_ptr()
