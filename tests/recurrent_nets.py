"""A model for each of the layers that cuDNN runs."""

import functools

from torch import nn

LAYERS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN_TANH": nn.RNN,
    "RNN_RELU": functools.partial(nn.RNN, nonlinearity="relu"),
}


class Recurrent(nn.Module):
    """Takes 6 features. A `gain` multiplies the layer's gradients; the layers around it are frozen."""

    def __init__(self, mode, dropout=0.0, flattens=False, gain=None):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 2), nn.Linear(4, 3)
        self.requires_grad_(gain is None)
        self.rnn = LAYERS[mode](2, 4, batch_first=True, dropout=dropout)
        self.flattens, self.gain = flattens, gain or 1.0

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.head(self.rnn(self.embed(x.view(-1, 3, 2)))[0][:, -1].float() * self.gain)
