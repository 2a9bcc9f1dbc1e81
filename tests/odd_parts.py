"""Layers from [B, 8] to [B, 8] that are awkward to stack, as people write them."""

import functools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Of(nn.Module):
    """`function(layer, h)`, where the layer holds `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, h):
        return self.function(self, h)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


def hooked(change):
    def function(_, h):
        if h.requires_grad:
            h.register_hook(change)
        return h

    return lambda: Of(function)


def with_parameter_hook():
    layer = nn.Linear(8, 8)
    layer.weight.register_hook(lambda gradient: gradient * 0.5)
    return layer


def with_module_hook():
    layer = nn.Linear(8, 8)
    layer.register_full_backward_hook(lambda _, of_inputs, of_outputs: (of_inputs[0] + 0.01,))
    return layer


def filled(_, h):
    out = torch.zeros(len(h), 8, device=h.device)
    for start in (0, 4):
        out[:, start : start + 4] = h[:, start : start + 4].sin()
    return out


def passing_messages(_, h):
    nodes, edges = h.view(-1, 4, 2), torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]], device=h.device)
    return torch.zeros_like(nodes).index_add_(1, edges[1], nodes[:, edges[0]]).flatten(1)


def through_a_view(layer, h):
    pairs = layer.inner(h.view(-1, 2, 4))
    first = pairs[:, 0]
    pairs[:, 1] *= 2
    pairs.relu_()
    return torch.cat([first, pairs[:, 1]], 1)


def ghost_norm(layer, h):
    """Up to three samples make one chunk."""
    return torch.cat([F.layer_norm(chunk, chunk.shape) for chunk in h.chunk(math.ceil(len(h) / 3))])


def clipping_its_weights(layer, h):
    layer.inner.weight.data.clamp_(-0.2, 0.2)
    return layer.inner(h)


def recurrent(kind, **more):
    return lambda: Of(lambda s, h: s.inner(h.view(-1, 4, 2))[0].flatten(1), inner=kind(2, batch_first=True, **more))


def attention():
    inner = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return Of(lambda s, h: s.inner(h.view(-1, 2, 4)).flatten(1), inner=inner)


def of(function, **makers):
    return lambda: Of(function, **{name: make() for name, make in makers.items()})


# Each sample's result depends on that sample alone.
APART = {
    "attention": attention,
    "GRU": recurrent(nn.GRU, hidden_size=2),
    "LSTM with a projection": recurrent(nn.LSTM, hidden_size=3, proj_size=2),
    "message passing": of(passing_messages),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "clipped weights": of(clipping_its_weights, inner=lambda: nn.Linear(8, 8)),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "PReLU": nn.PReLU,
    "Conv1d": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    "samples second": of(lambda _, h: h.view(len(h), 2, 4).transpose(0, 1).softmax(2).transpose(0, 1).flatten(1)),
    "a cached table": lambda: Of(lambda s, h: h + s.table(), table=functools.cache(lambda: torch.arange(8.0).sin())),
    "one-hot": of(lambda _, h: h + F.one_hot(h.argmax(1), 8)),
}
# Padding would change these, or Python takes part in their gradients.
NOT_PADDED = {
    "gradient reversal": of(lambda _, h: Reversal.apply(h)),
    "straight through": of(lambda _, h: h + 0.1 * StraightThrough.apply(h)),
    "checkpointing": of(lambda s, h: checkpoint(s.inner, h, use_reentrant=False), inner=lambda: nn.Linear(8, 8)),
    "a parameter's hook": with_parameter_hook,
    "a module's hook": with_module_hook,
    "a tensor's hook": hooked(lambda gradient: gradient.clamp(-0.01, 0.01)),
    "a hook that centres": hooked(lambda gradient: gradient - gradient.mean(0)),
    "filling zeros": of(filled),
    "writing through a view": of(through_a_view, inner=lambda: nn.Linear(4, 4)),
    "BatchNorm": lambda: nn.BatchNorm1d(8, eps=0.1),
    "ghost norm": of(ghost_norm),
    "centring": of(lambda _, h: h - 0.5 * h.mean(0)),
    "by the batch's length": of(lambda _, h: h / len(h)),
    "a softmax over samples": of(lambda _, h: h + h.softmax(0)),
    "rolled": of(lambda _, h: h + h.roll(1, 0)),
    "scrambled": of(lambda _, h: h + h.t().reshape(h.shape)),
    "similarities": of(lambda _, h: 0.1 * h @ h.t() @ h),
    "the first sample": of(lambda _, h: h + h[0]),
}
# These are the same function of each sample in all batches but those of one size.
BY_SIZE = {
    "a norm unless alone": of(lambda _, h: F.batch_norm(h, None, None, training=True, eps=0.1) if len(h) > 1 else h),
    "doubled in threes": of(lambda _, h: h * 2 if len(h) == 3 else h),
    "detached when alone": of(lambda s, h: s.inner(h if len(h) > 1 else h.detach()) + h, inner=lambda: nn.Linear(8, 8)),
    "a norm of four vectors": of(
        lambda s, h: h + s.norm(s.vectors)[0],
        norm=lambda: nn.BatchNorm1d(8),
        vectors=lambda: nn.Parameter(torch.randn(4, 8)),
    ),
}
PARTS = APART | NOT_PADDED | BY_SIZE


def masked(_, h):
    out, positive = h.clone(), h > 0
    out[positive] = h[positive] * 2
    return out


def counting(layer, h):
    layer.calls += 1
    return h


def remembering(layer, h):
    out = h if layer.last is None else h + layer.last
    layer.last = h.detach().mean(0) if layer.training else None
    return out


def warming_up(layer, h):
    layer.calls += 1
    return h if layer.calls < 500 else 2 * h


def reversing(layer, h):
    """As in domain-adversarial training, only the gradient depends on the count."""
    layer.calls += layer.training
    scale = min(layer.calls / 100, 1)
    if h.requires_grad:
        h.register_hook(lambda gradient: -scale * gradient)
    return h


def centring_once(layer, h):
    if layer.training and not layer.is_set:
        layer.centre.copy_(h.detach().mean(0))
        layer.is_set = True
    return h - layer.centre


def with_flag():
    layer = Of(centring_once, is_set=False)
    layer.register_buffer("centre", torch.zeros(8))
    return layer


def averaging(layer, h):
    if layer.training:
        layer.mean.data.lerp_(h.detach().mean(0), 0.1)
    return h if layer.training else h - layer.mean


def seeding(_, h):
    torch.manual_seed(0)
    return h + torch.randn_like(h)


def through_numpy(_, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: torch.from_numpy(np.clip(gradient.numpy(), -0.1, 0.1)))
    return h


def with_hidden_view():
    layer = Of(lambda s, h: s.inner(h) + s.views[0], inner=nn.Linear(8, 8))
    layer.views = [layer.inner.weight.detach()[0]]
    return layer


# No record can stand for these, for the reason given.
SERIAL = {
    "a branch on a value": (of(lambda _, h: h.relu() if h.sum() > 0 else h.sin()), "values in Python"),
    "a mask": (of(masked), "for a shape, in index"),
    "a cumulative average": (lambda: nn.BatchNorm1d(8, momentum=None), "values in Python"),
    "a counter": (of(counting, calls=int), "the Python value 1.calls"),
    "a list that grows": (of(lambda s, h: s.seen.append(len(h)) or h, seen=list), "the Python value 1.seen"),
    "NumPy's noise": (of(lambda _, h: h + torch.tensor(np.random.normal(size=h.shape)).float()), "outside torch"),
    "Python's coin": (of(lambda _, h: h if random.random() < 0.999 else h.relu()), "outside torch"),
    "a seed": (of(seeding), "sets the state"),
    "a hook in NumPy": (of(through_numpy), "in numpy"),
    "a view in a list": (with_hidden_view, "keeps a view of a weight"),
}
# What these compute depends on state that no checkpoint has, with the name given.
STATEFUL = {
    "a warm-up": (of(warming_up, calls=int), "1.calls"),
    "a growing reversal": (of(reversing, calls=int), "1.calls"),
    "a flag": (with_flag, "1.is_set"),
    "a tensor that it keeps": (of(remembering, last=lambda: None), "1.last"),
    "a tensor that it changes": (of(averaging, mean=lambda: torch.zeros(8)), "1.mean"),
    "a coin": (of(lambda s, h: h if s.coin.random() < 0.999 else -h, coin=lambda: random.Random(0)), "1.coin"),
    "NumPy's generator": (of(lambda s, h: h * (s.rng.random() < 2), rng=lambda: np.random.default_rng(0)), "1.rng"),
    "torch's generator": (of(lambda s, h: h + torch.rand(8, generator=s.rng), rng=torch.Generator), "1.rng"),
}


def model(part):
    """Takes 6 features, and scores 3 classes."""
    return nn.Sequential(
        nn.Linear(6, 8), (PARTS.get(part) or (SERIAL | STATEFUL)[part][0])(), nn.Tanh(), nn.Linear(8, 3)
    )


class Rotary(nn.Module):
    """Like `model`, with the layers whose types autocast must see to."""

    def __init__(self):
        super().__init__()
        self.qkv, self.slope, self.head = nn.Linear(2, 6), nn.PReLU(), nn.Linear(2, 3)
        self.filters = nn.Conv1d(3, 3, 1)
        self.register_buffer("cos", torch.rand(3, 2))

    def forward(self, x):
        q, k, v = self.slope(self.filters(self.qkv(x.reshape(-1, 3, 2))))[:, None].chunk(3, -1)
        attended = F.scaled_dot_product_attention(q * self.cos, k * self.cos, v).mean((1, 2))
        return self.head(attended) + torch.cdist(attended, self.cos)
