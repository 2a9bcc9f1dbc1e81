"""Live objects from a script or a notebook, on two processes."""

import torch
from sklearn.datasets import load_wine
from torch import nn

import simulator


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(13, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x):
        return self.layers(x)


x, y = load_wine(return_X_y=True)
x = (x - x.min(0)) / (x.max(0) - x.min(0))
overrides = "algorithm=fedprox partition.clients=8 rounds=60 local.epochs=3 local.lr=0.5 nprocs=2"
result = simulator.run(overrides, model=Net, data=(x, y))
print("accuracy:", result.summary["test/accuracy"])
print("first wine:", result.model(torch.tensor(x[:1], dtype=torch.float32)).argmax().item())
