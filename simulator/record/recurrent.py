"""Recurrent layers cell by cell. Their fused kernels take one client, and cuDNN's keep a state that no record has."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.record.draws import NotRecordable

State = tuple[Tensor, ...]
"""The hidden values [B, H], and then an LSTM's cell."""
Cell = Callable[[Tensor, Tensor, State], State]
"""The next state, from the input's share of the gates, the hidden values' share, and the state."""


def _lstm(driven: Tensor, recalled: Tensor, state: State) -> State:
    admit, forget, candidate, show = (driven + recalled).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(driven: Tensor, recalled: Tensor, state: State) -> State:
    width = state[0].shape[1]
    (gates, candidate), (own_gates, own) = (each.split(2 * width, 1) for each in (driven, recalled))
    reset, keep = (gates + own_gates).sigmoid().chunk(2, 1)
    candidate = (candidate + reset * own).tanh()
    return (candidate + keep * (state[0] - candidate),)


CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda driven, recalled, _: ((driven + recalled).tanh(),),
    torch.rnn_relu: lambda driven, recalled, _: ((driven + recalled).relu(),),
}


def unrolled(function: Any, keeps_lstm: bool, input: Tensor, first: Any, weights: Any, *settings: Any) -> Any:
    """What one of the functions in CELLS gives. With `keeps_lstm`, the function itself computes a plain LSTM."""
    if isinstance(first, Tensor) and not first.is_floating_point():  # The sizes of its batches.
        raise NotRecordable("it has a recurrent layer on packed sequences")
    has_biases, layers, dropout, training, both_ways, batch_first = settings
    cell, size = CELLS[function], len(weights) // (layers * (1 + both_ways))
    if keeps_lstm and cell is _lstm and size % 2 == 0:
        return function(input, first, weights, *settings)
    x = input if batch_first else input.transpose(0, 1)
    firsts, last = [first] if isinstance(first, Tensor) else first, list[State]()
    for layer in range(layers):
        x, directions = F.dropout(x, dropout, training and layer > 0), []
        for order in (1, -1)[: 1 + both_ways]:
            of_input, of_state, *more = weights[len(last) * size :][:size]
            bias, own_bias = more[:2] if has_biases else (None, None)
            if has_biases and cell is not _gru:  # A GRU's reset gate acts on the second bias.
                bias, own_bias = more[0] + more[1], None
            state, outputs = tuple(each[len(last)] for each in firsts), []
            for driven in F.linear(x, of_input, bias).unbind(1)[::order]:
                state = cell(driven, F.linear(state[0], of_state, own_bias), state)
                if size % 2:  # An LSTM's projection.
                    state = F.linear(state[0], more[-1]), state[1]
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::order], 1))
            last.append(state)
        x = torch.cat(directions, 2)
    return x if batch_first else x.transpose(0, 1), *(torch.stack(each) for each in zip(*last, strict=True))
