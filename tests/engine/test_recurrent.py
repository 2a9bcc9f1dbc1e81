"""Every kind of recurrent layer stacks."""

import pytest
import reference
import torch
from conftest import clients_of
from torch import nn

from simulator.errors import ConfigError

ARRAYS = clients_of([3, 8, 6, 5], (5, 4))
LOCAL = "rounds=2 local.batch_size=4 local.shuffle=false local.lr=0.2 pack_size=2"
LAYERS = {
    "gru": lambda: nn.GRU(4, 6, batch_first=True),
    "deep_gru": lambda: nn.GRU(4, 3, 2, bidirectional=True),
    "bare_gru": lambda: nn.GRU(4, 6, bias=False, batch_first=True),
    "tanh": lambda: nn.RNN(4, 3, 2, bidirectional=True, batch_first=True),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu"),
}


class Recurrent(nn.Module):
    def __init__(self, layer, packs=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.head, self.packs = LAYERS[layer](), nn.Linear(6, 3), packs

    def forward(self, x):
        if self.packs:
            return self.head(self.layer(nn.utils.rnn.pack_padded_sequence(x, [5] * len(x), True))[1][0])
        outputs, last = self.layer(x if self.layer.batch_first else x.transpose(0, 1))
        return self.head(outputs.mean(int(self.layer.batch_first))) + last.sum(0)[:, :3]


def model(layer):
    return f"model=custom model._target_={__name__}.Recurrent +model.layer={layer}"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_stacked_layer_agrees_with_a_plain_loop(run, npz, layer):
    result = run(npz(**ARRAYS), LOCAL, model(layer))
    expected, _ = reference.train(Recurrent(layer), ARRAYS, 2, batch_size=4, lr=0.2)
    assert result.summary["engine"] == "stacked"
    torch.testing.assert_close(result.weights, expected, atol=2e-6, rtol=0)


def test_a_gru_has_the_same_bits_on_two_ranks_and_is_captured(run, on_gpu, npz):
    common = npz(**ARRAYS), LOCAL, model("gru"), "engine=stacked"
    one, captured = run(*common), on_gpu(*common, "capture=true")
    assert run(*common, nprocs=2).outcome == one.outcome
    assert captured.summary["replayed_steps"] > 0.25
    torch.testing.assert_close(captured.weights, one.weights, atol=2e-6, rtol=0)


def test_packed_sequences_train_serially(run, npz):
    common = npz(**ARRAYS), LOCAL, model("gru"), "+model.packs=true"
    assert run(*common).summary["engine"] == "serial"
    with pytest.raises(ConfigError, match="can't be stacked"):
        run(*common, "engine=stacked")
