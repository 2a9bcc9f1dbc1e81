"""A model of one's own: any nn.Module will do."""

from torch import nn


class Net(nn.Module):
    def __init__(self, width=32, classes=2):
        super().__init__()
        # A lazy layer takes its input size from the data.
        self.hidden, self.head = nn.LazyLinear(width), nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.hidden(x.flatten(1)).relu())
