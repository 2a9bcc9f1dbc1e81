"""Recurrent layers cell by cell, since vmap has no rule for their fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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


def unrolled(cell: Cell, pack: object, input: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
    """A rule for the function whose cell this is."""
    if isinstance(first, Tensor) and not first.is_floating_point():  # The sizes of its batches.
        raise NotImplementedError("a recurrent layer on packed sequences")
    has_biases, layers, dropout, training, both_ways, batch_first = settings
    x, size = input if batch_first else input.transpose(0, 1), 4 if has_biases else 2
    if len(weights) != layers * (1 + both_ways) * size:
        raise NotImplementedError("an LSTM with projections")
    firsts, last = [first] if isinstance(first, Tensor) else first, list[State]()
    for layer in range(layers):
        x, directions = F.dropout(x, dropout, training and layer > 0), []
        for order in (1, -1)[: 1 + both_ways]:
            of_input, of_state, *biases = weights[len(last) * size :][:size]
            bias, own_bias = biases or (None, None)
            if biases and cell is not _gru:  # A GRU's reset gate acts on the second bias.
                bias, own_bias = biases[0] + biases[1], None
            state, outputs = tuple(each[len(last)] for each in firsts), []
            for driven in F.linear(x, of_input, bias).unbind(1)[::order]:
                state = cell(driven, F.linear(state[0], of_state, own_bias), state)
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::order], 1))
            last.append(state)
        x = torch.cat(directions, 2)
    return x if batch_first else x.transpose(0, 1), *(torch.stack(each) for each in zip(*last, strict=True))
