"""FedPAC: Xu, Tong and Huang, "Personalized Federated Learning with Feature Alignment and Classifier Collaboration"
(arXiv 2306.11867).

A shared body f with outputs in R^d, and a head for each client. A client trains its head for one epoch, and then the
body on CE + alignment * |f(x) - c_y|^2 / d, where c_y is the global centroid of class y. The server averages the
bodies and the centroids, and gives client i the heads' mixture a that minimises a' P a over the simplex, with

    P_jl = V_j [j = l] + <H_i - H_j, H_i - H_l>.

H_j has a row for each class: its share of client j's samples times its mean feature. V_j is the variance of H_j.

Departures: a class that no client of a round holds keeps its centroid; the mixture is renormalised after the cut-off.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    Federation,
    Gather,
    NotNegative,
    Pack,
    SetupContext,
    State,
    Sum,
    Update,
    Weights,
    derived,
    input_of,
    option,
)
from simulator.algorithms.personalised import PERSONAL, PersonalHead

CUT_OFF = 1e-3
PROBLEM_NUMBERS = 2**23  # How much of the clients' matrices P is held at a time.
RIDGE, TOLERANCE, PATIENCE = 1e-11, 1e-9, 5


@option("algorithm=fedpac")
class FedPac(PersonalHead):
    alignment: NotNegative
    """The paper's lambda."""
    head_lr: NotNegative
    classes: int = derived()

    has_own_loss, task = True, "classification"
    refuses = dict.fromkeys(
        ("deadline", "over_selection"), "has no rule for a client that is late for one of its phases"
    )
    refuses |= dict.fromkeys(("aggregator", "privacy", "dp_sgd"), "sends heads and class statistics, which bypass it")

    def fitted(self, context: SetupContext) -> Algorithm:
        head = context.head(self.head, takes_features=True)
        return replace(self, head=head, classes=context.classes).keeping(context, context.weights_of(head))

    def round(self, fed: Federation, state: State) -> State:
        cohort = fed.sample()
        if not (out := fed.exchange(cohort, lambda pack: self._train(state, pack))):
            return state

        counts = out["classes"]["count"].unsqueeze(1)
        centroids, known = out["classes"]["sum"] / counts.clamp(min=1), counts > 0
        if "centroids" in state:
            centroids, known = torch.where(known, centroids, state["centroids"]), known | state["known"]

        mixtures = combination(out["H"].flatten(1).double(), out["V"].double())
        heads = {name: torch.tensordot(mixtures, head.double(), 1).float() for name, head in out["heads"].items()}

        def reply(pack: Pack) -> dict[str, Any]:
            own = {name: head[pack.places] for name, head in heads.items()}
            pack.state.set(PERSONAL, own)
            pack.count(down=sum(head.nbytes for head in own.values()))
            return {}

        fed.exchange(cohort, reply)
        return {**fed.step(state, out["update"]), "centroids": centroids, "known": known}

    def _train(self, state: State, pack: Pack) -> dict[str, Any]:
        head = self.personal_names
        weights = state["model"] | self.personal(pack, state["model"])
        before = self.statistics(pack, weights)
        weights = pack.fit(weights, only=head, epochs=1, lr=self.head_lr)

        if "centroids" in state:
            own_means = before["sum"] / before["count"].clamp(min=1).unsqueeze(2)
            targets = torch.where(state["known"], state["centroids"], own_means)
            pack.count(down=targets.nbytes)
            weights = pack.fit(weights, loss=self._aligned, client_extras={"c": targets}, only=self.body_names)
        else:
            weights = pack.fit(weights, only=self.body_names)

        after = self.statistics(pack, weights)
        return {
            "heads": Gather({name: weights[name] for name in head if name in pack.parameters}),
            "H": Gather(before["H"]),
            "V": Gather(before["V"]),
            "classes": Sum({key: after[key] for key in ("count", "sum")}),
            "update": Update(self.keep_personal(pack, state["model"], weights)),
        }

    def _aligned(self, module: nn.Module, batch: Batch) -> Tensor:
        features, output = input_of(module, str(self.head), batch.x)
        distance = batch.mixed(lambda y, _: (features - batch.extras["c"][y]).square().mean(1))
        return batch.loss(output) + self.alignment * distance

    def statistics(self, pack: Pack, weights: Weights) -> dict[str, Tensor]:
        """Each client's `count` [K, C] and `sum` of features [K, C, d] by class, and its `H` [K, C, d] and `V` [K]."""

        def measure(module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> dict[str, Tensor]:
            classes = torch.arange(self.classes, device=y.device).unsqueeze(1)
            features, members = input_of(module, str(self.head), x)[0] * real.unsqueeze(1), (y == classes) * real
            return {"count": members.sum(1), "sum": members @ features, "square": features.square().sum()}

        sums = pack.apply(measure, weights, masked=True)
        n = sums["count"].sum(1)
        h = sums["sum"] / n.view(-1, 1, 1)
        return sums | {"H": h, "V": ((sums["square"] / n - h.square().sum((1, 2))) / n).clamp(min=0)}


def combination(h: Tensor, v: Tensor) -> Tensor:
    """Row i is client i's weights for the m heads, from the flattened H [m, C * d] and V [m], in float64."""
    h = h - h.mean(0)  # Only differences count, and this keeps their digits.
    gram, rows = h @ h.T, []
    for own in torch.arange(len(v)).split(max(1, PROBLEM_NUMBERS // len(v) ** 2)):
        across = gram[own]
        p = (gram - across.unsqueeze(1)) - (across - gram[own, own].unsqueeze(1)).unsqueeze(2) + v.diag()
        weights, solved = minimise_on_simplex((p + p.mT) / 2)
        # Of a thousand equal weights none is above the cut-off, so the largest always stay.
        weights = weights * ((weights > CUT_OFF) | (weights >= weights.amax(1, keepdim=True) / 2))
        unchanged = torch.eye(len(v), dtype=v.dtype)[own]
        rows.append(torch.where(solved.unsqueeze(1), weights / weights.sum(1, keepdim=True), unchanged))
    return torch.cat(rows)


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
