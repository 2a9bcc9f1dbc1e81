"""A causal model's pass over a batch's texts laid end to end: no padding, and each shared beginning once.

Attention goes text by text. The output layer is left to the loss, which applies it to the scored tokens alone.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from simulator.data.labels import NO_LABEL
from simulator.data.tensors import Padded, Tensors
from simulator.models.modes import has_dropout
from simulator.models.unpacking import OwnForward, Unpacker

ATTENTION = "fedstack_packed"
LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Logits:
    """It stands for a tensor [B, T, vocabulary] that is never made."""

    hidden: Tensor
    """Of each packed token [N, width]."""
    places: Tensor
    """Where each of the batch's tokens is among those [B, T]."""
    head: nn.Module
    vocabulary: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.places.shape, self.vocabulary])

    def __getitem__(self, index: Any) -> "Logits":
        return replace(self, places=self.places[index])

    def tensor(self) -> Tensor:
        logits: Tensor = self.head(self.hidden[self.places])
        return logits

    def token_scores(self, y: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
        """Each labelled token's cross-entropy and likeliest class [B, T]; and 0 for the others."""

        def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.head(hidden).float()
            return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing), logits.argmax(1)

        def keeping_no_logits(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            if not hidden.requires_grad:
                return score(hidden, targets)
            if any(weight.requires_grad for weight in self.head.parameters()):
                return checkpoint(score, hidden, targets, use_reentrant=False)
            # A token's loss depends on its own state alone, so its gradient can be taken now and be weighted later.
            losses, likeliest = score(alone := hidden.detach().requires_grad_(), targets)
            (slopes,) = torch.autograd.grad(losses.sum(), alone)
            return losses.detach() + ((hidden - hidden.detach()) * slopes).sum(1), likeliest

        where, size = (y != NO_LABEL).nonzero(as_tuple=True), LOGITS_AT_ONCE // self.vocabulary + 1
        hidden = self.hidden.index_select(0, self.places[where])
        losses, likeliest = map(
            torch.cat, zip(*map(keeping_no_logits, hidden.split(size), y[where].split(size)), strict=True)
        )
        return losses.new_zeros(y.shape).index_put(where, losses), torch.zeros_like(y).index_put(where, likeliest)


@dataclass(frozen=True)
class Texts:
    """How texts lie in a packed row. Each has added the tokens that it doesn't share with the one before."""

    added: list[int]
    lengths: list[int]
    keys: Tensor
    """The places of each one's tokens, shared or not, text after text."""


class Packed(OwnForward):
    """In place of the `forward` of a causal model of `transformers`, with or without adapters."""

    def __init__(self, unpacker: Unpacker, module: Any) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        super().__init__(unpacker, module.forward)
        model = module.get_base_model() if hasattr(module, "get_base_model") else module
        usual = AttentionInterface()["sdpa"]
        AttentionInterface.register(ATTENTION, lambda *given, **more: _attention(usual, *given, **more))
        AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(ATTENTION)
        self._decoder, self._head = model.base_model, model.get_output_embeddings()
        self._vocabulary = len(self._head.weight)

    @functools.cached_property
    def _has_dropout(self) -> bool:
        return has_dropout(self._decoder)

    def __call__(self, x: Tensors) -> Logits:
        (batch,) = self.unpacker.leaves(x).values()
        assert isinstance(batch, Padded)
        texts = [ids[:length] for ids, (length,) in zip(batch.values.tolist(), batch.sizes.tolist(), strict=True)]
        # Under dropout, each text needs its own draws.
        ids, positions, places, added = _pack(texts, shares=not (self._has_dropout and self._decoder.training))
        device, order = batch.values.device, [row for row, count in added.items() if count]
        keys = torch.tensor([place for row in order for place in places[row]], device=device)
        hidden = self._decoder(
            input_ids=torch.tensor([ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),  # So that the model makes none.
            use_cache=False,
            packed_texts=Texts([added[row] for row in order], [len(texts[row]) for row in order], keys),
        )[0][0]
        table = [own + [0] * (batch.values.shape[1] - len(own)) for own in places]
        return Logits(hidden, torch.tensor(table, device=device), self._head, self._vocabulary)


def _pack(texts: list[list[int]], shares: bool) -> tuple[list[int], list[int], list[list[int]], dict[int, int]]:
    """The row's tokens and their positions; each text's places there; and in the row's order, how many each adds."""
    ids, positions, places, added = list[int](), list[int](), [list[int]() for _ in texts], dict[int, int]()
    before: tuple[list[int], list[int]] = [], []
    for row in sorted(range(len(texts)), key=texts.__getitem__):
        alike = itertools.takewhile(bool, map(operator.eq, before[0], texts[row]))
        shared = before[1][: sum(alike) * shares]
        own = texts[row][len(shared) :]
        places[row], added[row] = [*shared, *range(len(ids), len(ids) + len(own))], len(own)
        ids, before = ids + own, (texts[row], places[row])
        positions += range(len(shared), len(texts[row]))
    return ids, positions, places, added


def _attention(
    usual: Callable[..., Any], layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *others: Any, **more: Any
) -> Any:
    """For tensors [1, heads, N, width]. A call without `packed_texts`, as in generation, is passed on."""
    if (texts := more.pop("packed_texts", None)) is None:
        return usual(layer, query, key, value, *others, **more)
    if len(texts.keys) > key.shape[2]:
        key, value = key.index_select(2, texts.keys), value.index_select(2, texts.keys)
    how = {"dropout_p": more.get("dropout", 0.0), "scale": more.get("scaling"), "enable_gqa": True}
    outputs = []
    for own in zip(
        query.split(texts.added, 2), key.split(texts.lengths, 2), value.split(texts.lengths, 2), strict=True
    ):
        shared = (length := own[1].shape[2]) - own[0].shape[2]
        mask = query.new_ones(length - shared, length, dtype=torch.bool).tril(shared) if shared else None
        outputs.append(F.scaled_dot_product_attention(*own, mask, is_causal=not shared, **how).transpose(1, 2))
    return torch.cat(outputs, 1), None
