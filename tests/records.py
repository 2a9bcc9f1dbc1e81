"""Samples of several tensors or of unequal length, and models that take them."""

import torch
from torch import nn

SIZES = [3, 4, 9, 14, 7]


class Records(torch.utils.data.Dataset):
    """A series, three facts and a category. Dictionaries and `(x, y)` pairs also name a client."""

    def __init__(self, form, ragged=False):
        generator, count = torch.Generator().manual_seed(0), sum(SIZES)
        self.form, self.y = form, torch.arange(count) % 2
        self.client = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
        self.lengths = torch.randint(1, 7, (count,), generator=generator) if ragged else torch.full((count,), 6)
        self.series = torch.randn(count, 6, 4, generator=generator) + self.y[:, None, None]
        self.facts = torch.randn(count, 3, generator=generator) * 5 + 20
        self.category = torch.randint(0, 50, (count,), generator=generator)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        series, facts, y, client = self.series[row, : self.lengths[row]], self.facts[row], self.y[row], self.client[row]
        named = {"facts": facts, "series": series}
        return {
            "pair": ((series, facts), y, client),
            "nested": (named, y, client),
            "flat": named | {"category": self.category[row], "label": y, "client": client},
            "deep": ((series, {"facts": facts, "more": (self.category[row], facts[:1])}), y, client),
            "series": (series, y, client),
            "pixels": {"pixel_values": series, "labels": y, "client": client},
            "triple": (series, facts, y),
            "quadruple": (series, facts, self.category[row], y),
            "twins": ((series, -series), y),
            "described": {"x": series, "facts": facts, "file": "a.png", "label": y},
        }[self.form]


class Mixed(nn.Module):
    """The mean over a series' steps, beside the facts and the category."""

    def __init__(self):
        super().__init__()
        self.series, self.facts, self.category = nn.Linear(4, 2), nn.Linear(3, 2), nn.Embedding(50, 2)

    def forward(self, series, facts, category=None, mask=None):
        steps = self.series(series).tanh()
        mean = steps.mean(1) if mask is None else (steps * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return mean + self.facts(facts / 100) + (0 if category is None else self.category(category))


class Three(Mixed):
    def forward(self, series, facts, category):
        return super().forward(series, facts, category)


class Deep(Mixed):
    def forward(self, series, rest):
        return super().forward(series, rest["facts"] + rest["more"][1], rest["more"][0])


class OneArgument(Mixed):
    def forward(self, batch):
        return super().forward(**batch) if isinstance(batch, dict) else super().forward(*batch)


class SeriesOnly(Mixed):
    def forward(self, x, x_mask=None):
        return super().forward(x, x.new_zeros(len(x), 3), mask=x_mask)


class Twins(Mixed):
    def forward(self, left, right):
        return self.series(left - right).mean(1)


def bert(kind="bert", dropout=0.0):
    """Random weights, large enough for padding to matter."""
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=16, initializer_range=0.5)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
    model = transformers.BertForSequenceClassification(config)
    return Wrapper(model) if kind == "wrapped" else model


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).logits
