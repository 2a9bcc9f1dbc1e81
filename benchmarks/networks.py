"""The benchmark's models, written as a user would write them. Every contender trains these same classes."""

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

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(1000, 96), nn.Parameter(torch.zeros(20, 96))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(96, 4, 384, batch_first=True) for _ in range(2)))
        self.out = nn.Linear(96, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layers(self.embedding(x.long()) + self.positions).mean(1))


class Table(nn.Module):
    """Takes tokens out of 40,000."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(40_000, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.embedding(x.long()).mean(1))
