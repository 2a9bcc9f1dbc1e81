"""FedRep: Collins et al., "Exploiting Shared Representations for Personalized Federated Learning" (arXiv 2102.07078).

Each client first trains its own head on the frozen shared body, and then the body under its frozen head. Only the
bodies are averaged.

Departure: the mean is by samples held.
"""

from simulator import Count, Pack, Weights, Workload, option
from simulator.algorithms.personalised import PersonalHead


@option("algorithm=fedrep")
class FedRep(PersonalHead):
    head_epochs: Count

    def workload(self) -> Workload:
        return Workload(self.body_names, fits=(self.head_epochs, None))

    def train(self, pack: Pack, weights: Weights) -> Weights:
        weights = pack.fit(weights, only=self.personal_names, epochs=self.head_epochs)
        return pack.fit(weights, only=self.body_names)
