"""cuDNN's recurrent layers, as far as a program can tell them from the CPU's.

The rules are those of torch's native/cudnn/RNN.cpp and cudnn/AutocastRNN.cpp. The maths is torch's own, cell by cell.
"""

import functools
import types
import warnings

import torch
import torch.backends.cudnn.rnn
from pretend_streams import map_tensors

aten = torch.ops.aten
dropout = types.SimpleNamespace(is_seeded=False)
"""One state for all layers on the device."""
_kernels = torch.library.Library("aten", "IMPL")


def _recur(operator, *args):
    if not torch.backends.cudnn.enabled:
        return operator.decompose(*args)
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=True))
    if len({weight.untyped_storage().data_ptr() for weight in given["params"]}) > 1:
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory", stacklevel=1)
    # Even for one layer, which has no dropout.
    if given["train"] and given["dropout"] and not dropout.is_seeded:
        torch.empty((), dtype=torch.int64, device="cuda").random_().item()
        dropout.is_seeded = True
    if torch.is_autocast_enabled("cuda"):
        # Whichever type autocast was asked for.
        args = map_tensors(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, args)
    with torch.autocast("cuda", enabled=False):
        outputs = operator.decompose(*args)
    for output in outputs:
        if output.requires_grad and not given["train"]:
            output.register_hook(_refuse_backward)
    return outputs


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _flatten(weights, *sizes):
    """Move the weights into one buffer."""
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return buffer


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden if input_bias is None else from_input + input_bias + from_hidden + hidden_bias
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (reset, keep, _), size = (from_input + from_hidden).sigmoid().chunk(3, 1), hidden.shape[1]
    new = (from_input[:, -size:] + reset * from_hidden[:, -size:]).tanh()
    return new + keep * (hidden - new), from_input.detach()


def install():
    # Inference mode passes autograd's kernels by.
    for key in ("AutogradCUDA", "CUDA"):
        _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            for operator in (layer.input, layer.data):
                _kernels.impl(operator, functools.partial(_recur, operator), key)
    _kernels.impl("_cudnn_rnn_flatten_weight", _flatten, "CUDA")
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda and torch.backends.cudnn.enabled
    torch.backends.cudnn.rnn.get_cudnn_mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index
