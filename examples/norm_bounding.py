"""Norm bounding (Sun et al., arXiv 1911.07963), with a bound that follows the median length of the updates."""

from simulator import Aggregator


class NormBounding(Aggregator):
    def __init__(self, memory=0.5):
        self.memory = memory

    def combine(self, updates, context):
        norms = updates.norms()  # [K]
        median = float(norms.quantile(0.5))
        bound = self.memory * context.state.get("bound", median) + (1 - self.memory) * median
        context.state["bound"] = context.metrics["train/bound"] = bound
        return updates.weighted_sum((bound / norms).where(norms > bound, 1) / len(updates))  # [d]
