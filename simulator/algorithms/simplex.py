"""Many small quadratic programmes at once."""

import torch
from torch import Tensor

RIDGE, TOLERANCE, PATIENCE = 1e-11, 1e-9, 5


def minimise_on_simplex(p: Tensor) -> tuple[Tensor, Tensor]:
    """For positive semi-definite float64 matrices P [N, m, m]: each a >= 0 with sum 1 that minimises a' P a [N, m],
    and whether it was found [N].

    Up to its sum, a is the b >= 0 that minimises b' P b / 2 - sum(b). That is solved by block principal pivoting
    (Judice and Pires, 1994): guess which entries are positive, solve for those, and move every wrong guess to the other
    side. When that stops helping, only the last wrong one is moved, which is sure to end.
    """
    count, size, _ = p.shape
    diagonal = p.diagonal(dim1=1, dim2=2)
    scale = diagonal.maximum(diagonal.amax(1, keepdim=True) * 1e-14).clamp(min=1e-100).rsqrt()
    identity = torch.eye(size, dtype=p.dtype)
    # With a unit diagonal, one small ridge suits clients of any scale.
    p = torch.where(identity > 0, 1 + RIDGE, p * scale.unsqueeze(1) * scale.unsqueeze(2))
    target = scale / scale.amax(1, keepdim=True)

    positive, solutions = target >= 1, torch.zeros_like(target)
    fewest, patience = torch.full((count,), size + 1), torch.full((count,), PATIENCE)
    solved, left = torch.zeros(count, dtype=torch.bool), torch.arange(count)
    for _ in range(50 + 10 * size):
        guess, matrices, wanted = positive[left], p[left], target[left]
        system = torch.where(guess.unsqueeze(1) & guess.unsqueeze(2), matrices, identity)
        b = torch.linalg.solve_ex(system, wanted * guess).result
        slack = (matrices @ b.unsqueeze(2)).squeeze(2) - wanted
        wrong = torch.where(guess, b < 0, slack < -TOLERANCE * wanted)
        faults = wrong.sum(1)
        solutions[left], solved[left] = b, (faults == 0) & b.isfinite().all(1)

        patience[left] = torch.where(faults < fewest[left], PATIENCE, patience[left] - 1)
        fewest[left] = fewest[left].minimum(faults)
        last = wrong & (wrong.cumsum(1) == faults.unsqueeze(1))
        positive[left] = guess ^ torch.where((patience[left] > 0).unsqueeze(1), wrong, last)
        if not len(left := left[faults > 0]):
            break
    solutions *= scale
    return solutions / solutions.sum(1, keepdim=True), solved
