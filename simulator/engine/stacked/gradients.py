"""A parameter's gradient for K clients, kept as a product where a linear layer makes it one."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from simulator.engine.weights import add_scaled, each


@dataclass
class Gradient:
    """The sum of `dense` terms [K, ...] and of products left [K, out, N] @ right [K, N, in].

    Plain SGD adds a product straight into the weights, so that the gradient is never written to memory.
    """

    dense: list[Tensor] = field(default_factory=list)
    products: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add_product(self, left: Tensor, right: Tensor) -> None:
        if left.itemsize >= 4:
            self.products.append((left, right))
        else:
            self.dense.append(torch.bmm(left, right.to(left.dtype)).float())

    def add_to(self, target: Tensor, factor: float | Tensor = 1.0) -> None:
        for term in self.dense:
            add_scaled(target, term, factor)
        for left, right in self.products:
            if isinstance(factor, Tensor):
                target.baddbmm_(left * each(factor, left), right)
            else:
                target.baddbmm_(left, right, alpha=factor)

    def tensor(self) -> Tensor:
        """The gradient itself. It may share memory with another, so don't change it in place."""
        terms = [*self.dense, *(torch.bmm(left, right) for left, right in self.products)]
        return sum(terms[1:], terms[0])


class Gradients(dict[str, Gradient]):
    """By parameter. As in autograd, one that isn't used has none."""

    def __missing__(self, name: str) -> Gradient:
        self[name] = Gradient()
        return self[name]

    def collapse(self) -> None:
        """Form each gradient, so that the batch it came from can be freed."""
        self.update({name: Gradient([gradient.tensor()]) for name, gradient in self.items()})
