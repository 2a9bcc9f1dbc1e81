"""Modules as users write them. Unless they say otherwise, they take 6 features and score 3 classes."""

import itertools
import os
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from simulator import FedAvg


class Plain(nn.Module):
    def __init__(self, width=8, inputs=6, classes=3):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, width), nn.Linear(width, classes)

    def forward(self, x):
        return self.b(self.between(self.a(x.flatten(1))))

    def between(self, h):
        return torch.tanh(h)


class Normed(Plain):
    def __init__(self, momentum=0.1, **kwargs):
        super().__init__(**kwargs)
        self.norm = nn.BatchNorm1d(8, momentum=momentum, eps=0.1)

    def between(self, h):
        return torch.tanh(self.norm(h)) + h


class NormedWithDropout(Normed):
    def between(self, h):
        return F.dropout(super().between(h), 0.3, self.training)


class Convolutional(nn.Module):
    """Takes 2x8x8 images."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False), nn.GroupNorm(2, 4))
        self.third = nn.Conv2d(4, 6, 2, stride=2)
        self.head = nn.Linear(24, 3)

    def forward(self, x):
        x = self.first(x)
        out = self.second(x)
        out += x
        out = F.avg_pool2d(self.third(out), 2) + F.max_pool2d(self.third(x), 2)
        return self.head(out.view(out.size(0), -1))


class FrozenAndTied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 5).requires_grad_(False)
        self.one, self.two, self.head = nn.Linear(5, 5, bias=False), nn.Linear(5, 5), nn.Linear(5, 3)
        self.two.weight = self.one.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, x):
        h = self.two(self.one(self.frozen(x)).tanh_())
        return self.head((h * self.gain + h @ self.one.weight + self.mask).softmax(1))


class InPlace(Plain):
    """Changes a linear layer's output in place, on inputs with more than one batch axis."""

    def __init__(self):
        super().__init__(inputs=3, width=4)
        self.queries = nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        return self.b(self.a(x.view(-1, 2, 3)).tanh_().sum(1) + self.a(self.queries).sum(0))


class Centring(Plain):
    def between(self, h):
        return torch.tanh(h - h.mean(0))


class FaintlyMixing(Plain):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def between(self, h):
        return torch.tanh(h + 1e-2 * self.gate * h.mean(0))


class DividingByBatch(Plain):
    def between(self, h):
        return torch.tanh(h) / len(h)


class Counting(Plain):
    """Keeps buffers of its own, one changed in place and one replaced."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("level", torch.zeros(8))

    def between(self, h):
        if self.training:
            self.calls += 1
            self.level = 0.5 * self.level + h.detach().mean(0)
        return torch.tanh(h)


class Attending(nn.Module):
    """Takes 5 token ids below 7."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 3, 2))[0][:, -1])


class Branching(Plain):
    def between(self, h):
        return h.tanh() if h.sum() > 0 else h.sigmoid()


class Hooked(Plain):
    def __init__(self):
        super().__init__()
        self.a.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))


class Aliasing(Plain):
    """Reaches a parameter by a way that the module doesn't know of."""

    def __init__(self):
        super().__init__()
        self.kept = [self.a.bias]

    def between(self, h):
        return torch.tanh(h * self.kept[0])


class Noisy(Plain):
    def between(self, h):
        return torch.tanh(h + torch.randn(h.shape) * np.random.rand())


class Unseeded(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(np.random.default_rng().random(8)).float(), persistent=False)
        self.a.requires_grad_(False).weight.copy_(self.shift[:, None])


def sparse(sparse=True):
    return nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.Flatten(), nn.Linear(8, 3))


def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(3))


class Bias(nn.Module):
    """Two logits that ignore the input: at zero, the gradient on a sample of class 0 is (-0.5, 0.5)."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.logits.expand(len(x), 2)


class Slope(nn.Module):
    """For class 0 the loss is 1000 + x . (a, b) to rounding, so a sample's gradient is its own features."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        logit = 1000 + x @ torch.cat([self.a, self.b])
        return torch.stack([torch.zeros_like(logit), logit], 1)


class Quadratic(nn.Module):
    """For class 0 and a sample (h, m), the loss is 1000 + h / 2 * (a - m)^2."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        logit = 1000 + x[:, 0] / 2 * (self.a - x[:, 1]) ** 2
        return torch.stack([torch.zeros_like(logit), logit], 1)


class SometimesB(Quadratic):
    """A client with h = 1 also wants b = 3, and the others never use b."""

    def forward(self, x):
        output = super().forward(x)
        return output + torch.cat([0 * self.b, (self.b - 3) ** 2 / 2]) if x[0, 0] == 1 else output


class InputNorm(nn.Module):
    def __init__(self, features=1):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(features, momentum=1.0), nn.Linear(features, 2)

    def forward(self, x):
        return self.head(self.norm(x))


class Faulty(Plain):
    """Takes digits. Misbehaves on one rank after some training steps."""

    def __init__(self, fault, rank=1, after=20):
        super().__init__(inputs=64, classes=10)
        self.fault, self.rank, self.left = fault, rank, itertools.count(after - 1, -1)

    def between(self, h):
        if (
            self.training
            and next(self.left) < 0
            and self.rank in ("all", dist.get_rank() if dist.is_initialized() else 0)
        ):
            if self.fault == "raise":
                raise ZeroDivisionError("the model's own fault")
            if self.fault == "exit":
                sys.exit()
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            print("hanging", flush=True)
            time.sleep(600)
        return torch.tanh(h)


class Damping(Plain):
    """Has a hook that stacking would lose, behind a random layer."""

    def between(self, h):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient * 0.1)
        return torch.tanh(h + 1e-9 * torch.randn_like(h))


class Remembering(Plain):
    """Feeds a layer from a buffer that it then replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.randn(8))
        self.mix = nn.Linear(8, 8)

    def between(self, h):
        out = torch.tanh(h + self.mix(self.centre))
        if self.training:
            self.centre = 0.99 * self.centre + 0.01 * h.detach().mean(0)
        return out


class Quirky(Plain):
    """Has an empty parameter, a buffer that the first call fills, and one that counts calls in evaluation too."""

    def __init__(self):
        super().__init__()
        self.marker = nn.Parameter(torch.empty(0))
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("calls", torch.zeros(()))

    def between(self, h):
        if self.table is None:
            self.table = torch.arange(8.0).sin()
        self.calls += 1
        return torch.tanh(h + self.table + 0.1 * self.calls)


class Unfit(Plain):
    def __init__(self, how):
        super().__init__(inputs=64, classes=10)
        self.how, self.steps, self.mean = how, 0, nn.Parameter(torch.zeros(8), requires_grad=False)
        if how == "sparse":
            self.register_buffer("graph", torch.eye(8).to_sparse())
        if how == "double":
            self.double()

    def between(self, h):
        if self.training and self.how == "frozen":
            self.mean.data.lerp_(h.detach().mean(0), 0.1)
        self.steps += self.training and self.how == "counts"
        return torch.tanh(h - self.mean)


class WithExtraState(Plain):
    def get_extra_state(self):
        return {"version": 1}


class Faint(Plain):
    """The first layer's gradient is too small for float16."""

    def forward(self, x):
        return self.b(self.a(x) * 2.0**-24)


class Transparent(nn.Module):
    """Its features are its two inputs."""

    def __init__(self):
        super().__init__()
        self.gain, self.head = nn.Parameter(torch.ones(())), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.gain * x)


class Behind(Plain):
    """Takes the output of Plain's first layer."""

    def __init__(self):
        super().__init__(inputs=8)


class Echo(nn.Module):
    """Its logits are its first three inputs, whatever it learns."""

    def __init__(self):
        super().__init__()
        self.a, self.idle = nn.Identity(), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.a(x)[:, :3] + 0 * self.idle


class Misbehaving(Plain):
    """Does in training something that no graph can hold."""

    calls = 0

    def __init__(self, how):
        super().__init__()
        self.how, self.steps = how, 0

    def between(self, h):
        if self.training and self.how == "attribute":
            self.steps += 1
        elif self.training and self.how == "global":
            Misbehaving.calls += 1
        elif self.how == "literal":
            h = h * torch.tensor([1.0, 2.0] * 4, device=h.device)
        elif self.how == "list":
            h.detach().tolist()
        return torch.tanh(h)


class AdaptingInEvaluation(Plain):
    def between(self, h):
        return torch.tanh(h if self.training else h - h.mean(0))


TEMPERATURE = {"now": 1.0}


class Annealed(Plain):
    def between(self, h):
        return torch.tanh(h / TEMPERATURE["now"])


class Annealing(FedAvg):
    """Changes Annealed's arithmetic late in a run."""

    def round(self, fed, state):
        TEMPERATURE["now"] = 1.0 if fed.round < 7 else 2.0
        return super().round(fed, state)


class RecurrentWithDropout(Recurrent):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, 2, batch_first=True, dropout=0.2)


class Ending(Plain):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def forward(self, x):
        output = super().forward(x)
        if self.last == "tuple":
            return (output, output * 2) if self.training else output
        if self.last == "softmax_in_evaluation":
            return output if self.training else output.softmax(1)
        return output.sigmoid() if self.last == "sigmoid" else getattr(output, self.last)(1)


class LowRank(nn.Module):
    """A frozen linear layer with an adapter, under the names that peft gives them."""

    active_adapters = ("default",)

    def __init__(self, inputs, outputs, rank=2):
        super().__init__()
        self.base_layer, self.scaling = nn.Linear(inputs, outputs).requires_grad_(False), {"default": 2.0}
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, outputs, bias=False)})
        nn.init.zeros_(self.lora_B["default"].weight)

    def get_base_layer(self):
        return self.base_layer

    def forward(self, x):
        return self.base_layer(x) + self.scaling["default"] * self.lora_B["default"](self.lora_A["default"](x))


class Adapted(Plain):
    def __init__(self, inputs=6, classes=3, dropout=0.0):
        super().__init__(inputs=inputs, classes=classes)
        self.a, self.dropout = LowRank(inputs, 8), dropout

    def between(self, h):
        return F.dropout(torch.tanh(h), self.dropout, self.training)


class AdaptedAndTied(Adapted):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(6, 8, bias=False)
        self.twin.weight = self.a.base_layer.weight

    def forward(self, x):
        return super().forward(x) + self.twin(x)[:, :3]


class Bowl(nn.Module):
    """With `second` as the task's loss, that of a sample is |(a, b) - x|^2 / 2."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return ((torch.cat([self.a, self.b]) - x).square().sum(1, keepdim=True) / 2).expand(-1, 2)


def second(output, y):
    return output[:, 1]


class FrozenHead(Plain):
    def __init__(self):
        super().__init__()
        self.b.requires_grad_(False)
