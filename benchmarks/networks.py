"""The benchmark's models, written as a user would write them. Every contender trains these same classes."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(784, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.relu(self.hidden(x.flatten(1))))


class LeNet(nn.Module):
    def __init__(self, channels: int = 1, padding: int = 2) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 6, 5, padding=padding), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class ColourLeNet(LeNet):
    def __init__(self) -> None:
        super().__init__(channels=3, padding=0)


class CharLstm(nn.Module):
    """The shape of LEAF's Shakespeare model, with ten classes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(80, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
        self.out = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(x.long()))
        return self.out(states[:, -1])


class Logistic(nn.Module):
    def __init__(self, features: int = 60) -> None:
        super().__init__()
        self.out = nn.Linear(features, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(2, outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.GroupNorm(2, outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.GroupNorm(2, outputs)]
        self.shortcut = nn.Sequential(*projection * (stride > 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x))))) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self, channels: int = 3, widths: tuple[int, ...] = (64, 64, 64, 128, 128, 256, 256, 512, 512)) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, widths[0], 3, 1, 1, bias=False), nn.GroupNorm(2, widths[0])
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))
        self.out = nn.Linear(widths[-1], 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.blocks(F.relu(self.norm(self.conv(x)))).mean((2, 3)))


class TwoConvolutions(nn.Module):
    """The shape of the network in pfl's own CIFAR-10 benchmark."""

    def __init__(self, channels: int = 3, side: int = 32) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.out = nn.Linear(64 * (side // 2 - 2) ** 2, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        x = F.relu(self.hidden(F.dropout(x, 0.25, self.training).flatten(1)))
        return self.out(F.dropout(x, 0.5, self.training))


class MlpWithDropout(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.out = nn.Linear(784, 128), nn.Linear(128, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(F.relu(self.fc1(x.flatten(1))), 0.2, self.training)
        return self.out(F.dropout(F.relu(self.fc2(x)), 0.2, self.training))


class Cnn4(nn.Module):
    """The shape of PFLlib's CNN."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 5), nn.Conv2d(32, 64, 5)
        self.hidden, self.out = nn.Linear(1024, 512), nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.out(F.relu(self.hidden(x.flatten(1))))


class Probe(Cnn4):
    def __init__(self) -> None:
        super().__init__()
        self.requires_grad_(False).out.requires_grad_()


class EmnistCnn(TwoConvolutions):
    """The shape of Reddi et al.'s EMNIST network, with ten classes."""

    def __init__(self) -> None:
        super().__init__(channels=1, side=28)


class ResNet8(ResNet18):
    def __init__(self) -> None:
        super().__init__(channels=1, widths=(16, 16, 32, 64))


class Encoder(nn.Module):
    """Takes 20 tokens out of 1,000. Its layers have torch's default dropout."""

    def __init__(self, width: int = 96, layers: int = 2, **layer: Any) -> None:
        super().__init__()
        layer = {"nhead": 4, "dim_feedforward": 384, "batch_first": True} | layer
        self.embedding, self.positions = nn.Embedding(1000, width), nn.Parameter(torch.zeros(20, width))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, **layer) for _ in range(layers)))
        self.out = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layers(self.embedding(x.long()) + self.positions).mean(1))


class Table(nn.Module):
    """Takes tokens out of 40,000."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(40_000, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.embedding(x.long()).mean(1))


# Two neighbours of each workload, to show that no short cut knows one model.


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU, dropout: float = 0) -> list[nn.Module]:
    """With any dropout before each layer."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [*[nn.Dropout(dropout)] * (dropout > 0), nn.Linear(inputs, outputs), activation()]
    return layers[:-1]


def stage(inputs: int, outputs: int, size: int, padding: int, *after: nn.Module) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, padding=padding), *after]


class DropoutA(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*perceptron(784, 200, 200, 10, dropout=0.1))


class DropoutB(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*perceptron(784, 100, 10, activation=nn.LeakyReLU, dropout=0.3))


class AdamA(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*perceptron(784, 50, 30, 10, activation=nn.Tanh))


class AdamB(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*perceptron(784, 128, 10))


class Cnn4A(nn.Sequential):
    """The shape of McMahan et al.'s CNN."""

    def __init__(self) -> None:
        first, second = (stage(*sizes, 5, 2, nn.ReLU(), nn.MaxPool2d(2)) for sizes in ((1, 32), (32, 64)))
        super().__init__(*first, *second, *perceptron(3136, 512, 10))


class Cnn4B(nn.Sequential):
    def __init__(self) -> None:
        first, second = (stage(*sizes, 3, 1, nn.MaxPool2d(2), nn.LeakyReLU()) for sizes in ((1, 24), (24, 48)))
        super().__init__(*first, *second, *perceptron(2352, 100, 10))


class EmnistA(nn.Sequential):
    def __init__(self) -> None:
        first, second = stage(1, 16, 3, 1, nn.ReLU()), stage(16, 32, 3, 1, nn.ReLU(), nn.MaxPool2d(2))
        super().__init__(*first, *second, *perceptron(6272, 64, 10, dropout=0.3))


class EmnistB(nn.Sequential):
    def __init__(self) -> None:
        first, second = stage(1, 24, 5, 0, nn.LeakyReLU(), nn.Dropout(0.1)), stage(24, 48, 3, 0, nn.ReLU())
        super().__init__(*first, *second, nn.MaxPool2d(2), *perceptron(5808, 100, 10))


class ResNet8A(ResNet18):
    def __init__(self) -> None:
        super().__init__(channels=1, widths=(32, 32, 64))


class ResNet8B(ResNet18):
    """Its widths fill no vector."""

    def __init__(self) -> None:
        super().__init__(channels=1, widths=(12, 12, 24, 24, 48))


class EncoderA(Encoder):
    def __init__(self) -> None:
        super().__init__(width=64, layers=3, nhead=2, dim_feedforward=128, norm_first=True)


class EncoderB(Encoder):
    def __init__(self) -> None:
        super().__init__(width=128, layers=1, nhead=8, dim_feedforward=256, activation="gelu")


class ProbeA(ResNet8):
    def __init__(self) -> None:
        super().__init__()
        self.requires_grad_(False).out.requires_grad_()


class ProbeB(LeNet):
    def __init__(self) -> None:
        super().__init__()
        self.conv1.requires_grad_(False)
        self.conv2.requires_grad_(False)


class TableA(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(50_000, 32, padding_idx=0), nn.Sequential(*perceptron(640, 20, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.embedding(x.long()))


class TableB(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.EmbeddingBag(40_000, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.embedding(x.long()))
