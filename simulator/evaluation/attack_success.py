"""How often poisoned test samples get the class that the attacker wants."""

import numpy as np
from torch import Tensor, nn

from simulator.engine.weights import Weights
from simulator.evaluation.pooled import measure_pooled
from simulator.federation.federation import Federation
from simulator.tasks.task import Measure


def attack_success(fed: Federation, weights: Weights, scores: Measure) -> dict[str, float]:
    """Among the seen clients' samples whose label the poison changes, so that a perfect model scores 0."""
    poisoning, test = fed.trainer.loader.poisoning, fed.data.held_out.get("test")
    if poisoning is None or not poisoning.setup.classes or test is None:
        return {}
    if not len(rows := np.flatnonzero(~np.isin(test.owner, fed.data.unseen))):
        return {}

    def measure(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        false_x, false_y = poisoning.applied(x, y)
        return {"is_changed": false_y != y, "is_fooled": scores(module, false_x, false_y)["accuracy"]}

    found = measure_pooled(fed, weights, measure, {"test": rows})["test"]
    fooled = found["is_fooled"][found["is_changed"] > 0]
    return {"test/attack_success": float(fooled.mean(dtype=float))} if len(fooled) else {}
