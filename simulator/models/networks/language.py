"""Models from token ids [B, T] to scores for the token after each [B, T, vocabulary]."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import Count, Fraction, option
from simulator.errors import ConfigError, require
from simulator.models.architecture import Architecture


@dataclass(frozen=True)
class _Language(Architecture):
    width: Count
    layers: Count

    takes_ids = True

    def check_task(self, task: str) -> None:
        if task != "next_token":
            raise ConfigError(f"model={self.name}: predicts the next token, and the task is {task}")


@option("model=char_lstm")
class CharLstm(_Language):
    """McMahan et al. (arXiv 1602.05629): embeddings of 8, and two layers of 256."""

    embedding: Count

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return _Recurrent(self, classes)


class _Recurrent(nn.Module):
    def __init__(self, sizes: CharLstm, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, sizes.embedding)
        self.lstm = nn.LSTM(sizes.embedding, sizes.width, sizes.layers, batch_first=True)
        self.head = nn.Linear(sizes.width, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(x))[0])


@option("model=transformer")
class Transformer(_Language):
    """A decoder with learnt positions, and LayerNorm before each attention and MLP."""

    heads: Count
    dropout: Fraction

    def __post_init__(self) -> None:
        require(self.width % self.heads == 0, "model.heads", self.heads, f"a divisor of model.width={self.width}")

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return _Decoder(self, shape[0], classes)


class _Decoder(nn.Module):
    def __init__(self, sizes: Transformer, length: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, sizes.width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, sizes.width))
        self.blocks = nn.Sequential(*(_Block(sizes) for _ in range(sizes.layers)), nn.LayerNorm(sizes.width))
        self.head = nn.Linear(sizes.width, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions[: x.shape[1]]))


class _Block(nn.Module):
    def __init__(self, sizes: Transformer) -> None:
        super().__init__()
        width, self._heads, self.drop = sizes.width, sizes.heads, nn.Dropout(sizes.dropout)
        self.project, self.merge = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.drop(self.merge(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(x))
