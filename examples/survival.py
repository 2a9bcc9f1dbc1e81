"""Survival analysis as a task of one's own: a Cox loss, and Harrell's concordance. A target is (time, event)."""

import numpy as np
import torch

from simulator import Task


class Cox(Task):
    outputs = 1  # The logarithm of a patient's relative risk.

    def loss(self, output, y):
        """The negative partial log-likelihood. Those at risk are the batch's patients who lasted at least as long."""
        risk, time, event = output[:, 0], y[:, 0], y[:, 1]
        at_risk = torch.where(time >= time[:, None], risk, -torch.inf)
        return event * (at_risk.logsumexp(1) - risk)

    def metrics(self, outputs, y):
        """Of the pairs whose order is known, the share in which the earlier event has the higher risk."""
        risk, time, event = outputs[:, 0], y[:, 0], y[:, 1]
        known = (time[:, None] < time) & (event[:, None] > 0)
        agreement = (1 + np.sign(risk[:, None] - risk)) / 2
        return {"concordance": agreement[known].mean() if known.any() else None}


def patients(count=1000):
    """Made-up features, targets and hospitals. Some patients leave the study before their event."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 6))
    event, leaving = rng.exponential(np.exp(x[:, 1] - 1.5 * x[:, 0])), rng.exponential(3, count)
    return x, np.stack([np.minimum(event, leaving), event <= leaving], 1), rng.integers(5, size=count)
