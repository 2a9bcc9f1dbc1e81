"""Membership inference by one threshold on the loss: Yeom et al., arXiv 1709.01604.

Each client gives as many members as non-members of each class, or the attack would tell clients or classes apart.
"""

import numpy as np

from simulator import randomness
from simulator.data.partitions.partition import shuffled_by
from simulator.engine.weights import Weights
from simulator.evaluation.pooled import measure_pooled
from simulator.federation.federation import Federation

FALSE_POSITIVES, LEAST_FOR_RATE, LEAST = 0.001, 3000, 10


def infer_membership(fed: Federation, weights: Weights, clients: np.ndarray) -> dict[str, object]:
    """Among the samples of these clients."""
    data, task, test = fed.all_data, fed.task, fed.all_data.held_out.get("test")
    if test is None or task.views or task.mixes_samples:
        return {"skipped": "it needs test samples, and a loss for each sample"}
    span = int(max(data.y.max(), test.y.max())) + 1
    members = np.flatnonzero(data.held_by(clients) & (data.y[data.rows] >= 0))
    others = np.flatnonzero(np.isin(test.owner, clients))
    kinds = data.owners[members] * span + data.y[data.rows[members]], test.owner[others] * span + test.y[others]
    inside, outside = matched(*kinds, randomness.generator(fed.seed, "audit"))
    if len(inside) < LEAST:
        return {"skipped": f"under {LEAST} test samples have a training sample of their client and class"}
    rows = {"train": data.rows[members[inside]], "test": others[outside]}
    found = measure_pooled(
        fed, weights, lambda module, x, y: {"": -task.scores(task.logits(module(x)), y)["loss"]}, rows
    )
    return {
        "members": len(inside),
        **attack_scores(*(found[split][""].reshape(len(inside), -1).mean(1) for split in rows)),
    }


def matched(one: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places in each, such that both have every kind equally often."""

    def chosen(own: np.ndarray, rival: np.ndarray) -> np.ndarray:
        order, rival = shuffled_by(own, rng), np.sort(rival)
        room = np.searchsorted(rival, own[order], "right") - np.searchsorted(rival, own[order])
        return np.sort(order[np.arange(len(own)) - np.searchsorted(own[order], own[order]) < room])

    return chosen(one, other), chosen(other, one)


def attack_scores(members: np.ndarray, others: np.ndarray) -> dict[str, float | None]:
    """A higher score stands for a member."""
    from sklearn.metrics import roc_auc_score, roc_curve

    is_member, scores = np.arange(len(members) + len(others)) < len(members), np.append(members, others)
    false, true, _ = roc_curve(is_member, scores, drop_intermediate=False)
    rate = float(true[false <= FALSE_POSITIVES].max()) if len(others) >= LEAST_FOR_RATE else None
    return {"auc": float(roc_auc_score(is_member, scores)), "true_positives_at_0.1%": rate}
