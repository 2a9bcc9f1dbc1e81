"""FedPer: Arivazhagan et al., "Federated Learning with Personalization Layers" (arXiv 1912.00818).

Each client trains the shared body and its own head together. Only the bodies are averaged.
"""

from dataclasses import dataclass

from simulator.algorithms.personalised import PersonalHead


@dataclass(frozen=True)
class FedPer(PersonalHead):
    pass
