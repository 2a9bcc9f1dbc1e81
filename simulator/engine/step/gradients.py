"""A parameter's gradient for K clients, kept as a product where a linear layer makes it one."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from simulator.engine.weights import Weights, add_scaled, each, norms


class Scaled(NamedTuple):
    """factor * (tensor - origin), with one factor or each client's [K]."""

    tensor: Tensor
    factor: float | Tensor
    origin: Tensor | None = None

    def difference(self) -> Tensor:
        return self.tensor if self.origin is None else self.tensor - self.origin


@dataclass
class Gradient:
    """The sum of `dense` terms [K, ...], of products left [K, out, N] @ right [K, N, in], and of `scaled` terms.

    Plain SGD adds a product straight into the weights, so that the gradient is never written to memory.
    """

    dense: list[Tensor] = field(default_factory=list)
    products: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    scaled: list[Scaled] = field(default_factory=list)
    """Only the optimiser adds these."""

    def add_to(self, target: Tensor, factor: float | Tensor = 1.0, keep: float = 1.0) -> None:
        """target = keep * target + factor * gradient"""
        products = [
            (left * each(factor, left) if isinstance(factor, Tensor) else left, right) for left, right in self.products
        ]
        alpha = 1.0 if isinstance(factor, Tensor) else factor
        if keep != 1:
            target.baddbmm_(*products.pop(), alpha=alpha, beta=keep) if products else target.mul_(keep)
        if len(self.scaled) == 1 and (pull := self.scaled[0]).tensor is target and pull.origin is not None:
            target.lerp_(pull.origin, each(torch.as_tensor(-factor * pull.factor), target))  # The same in one pass.
        else:
            for term, own in [(term.difference(), term.factor * factor) for term in self.scaled]:
                add_scaled(target, term, own)
        for term in self.dense:
            add_scaled(target, term, factor)
        for left, right in products:
            target.baddbmm_(left, right, alpha=alpha)

    def tensor(self) -> Tensor:
        """The gradient itself. It may share memory with another, so don't change it in place."""
        terms = [*self.dense, *(torch.bmm(left, right) for left, right in self.products)]
        terms += [
            s.difference() * (each(s.factor, s.tensor) if isinstance(s.factor, Tensor) else s.factor)
            for s in self.scaled
        ]
        return sum(terms[1:], terms[0])

    def norms(self) -> Tensor:
        """Each client's [K]. A thin product is not formed for that."""
        if not self.dense and len(self.products) == 1:
            left, right = self.products[0]
            (outputs, rows), inputs = left.shape[1:], right.shape[2]
            if rows * (outputs + inputs) < outputs * inputs:
                return (torch.bmm(left.mT, left) * torch.bmm(right, right.mT)).sum((1, 2)).clamp(min=0).sqrt()
        return norms({"": self.tensor()})

    def add_times(self, other: "Gradient", factors: Tensor) -> None:
        """Add S others for each client [K * S, ...], times their factors [K, S]. Its own dense term is changed."""
        for term in other.dense:
            scaled = (term * each(factors.flatten(), term)).unflatten(0, factors.shape).sum(1)
            self.dense[0].add_(scaled) if self.dense else self.dense.append(scaled)
        for left, right in other.products:
            left = (left * each(factors.flatten(), left)).unflatten(0, factors.shape).transpose(1, 2).flatten(2)
            self.products.append((left, right.unflatten(0, factors.shape).flatten(1, 2)))

    def joined(self) -> "Gradient":
        """The same, with at most one product."""
        if len(self.products) < 2:
            return self
        lefts, rights = zip(*self.products, strict=True)
        return Gradient(self.dense, [(torch.cat(lefts, 2), torch.cat(rights, 1))])


class Gradients(dict[str, Gradient]):
    """By parameter. As in autograd, one that isn't used has none."""

    def __missing__(self, name: str) -> Gradient:
        self[name] = Gradient()
        return self[name]

    def collapse(self) -> None:
        """Form each gradient, so that the batch it came from can be freed."""
        self.update({name: Gradient([gradient.tensor()]) for name, gradient in self.items()})


class StepGradient(MutableMapping[str, Tensor]):
    """What a gradient hook gets: a tensor [K, ...] for each trained parameter, which is formed when first read.

    `norms` and `add_to` need not form them, and neither does the optimiser if the hook returns this very object.
    """

    def __init__(self, terms: Gradients, weights: Weights) -> None:
        self.terms, self._weights = terms, weights
        self._formed: set[str] = set()

    def norms(self) -> Tensor:
        """Of each client's whole gradient [K]."""
        parts = [term.norms() for term in self.terms.values()] or [norms(dict(self))]
        return torch.stack(parts).norm(dim=0)

    def add_to(self, stacks: Weights, factor: float | Tensor = 1.0) -> Weights:
        """Add `factor`, which is one number or each client's [K], times the gradient to `stacks`, in place."""
        for name, term in self.terms.items():
            term.add_to(stacks[name], factor)
        return stacks

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._formed:
            like, term = self._weights[name], self.terms.get(name)
            # A dense term may share its memory with another's.
            self[name] = (
                torch.zeros_like(like) if term is None else term.tensor() if term.products else term.tensor() + 0
            )
        return self.terms[name].dense[0]

    def __setitem__(self, name: str, value: Tensor) -> None:
        self.terms[name] = Gradient([value.expand_as(self._weights[name])])
        self._formed.add(name)

    def __delitem__(self, name: str) -> None:
        self._weights = {key: w for key, w in self._weights.items() if key != name}
        self._formed.discard(name)
        self.terms.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
