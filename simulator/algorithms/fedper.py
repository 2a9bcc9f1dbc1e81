"""FedPer: Arivazhagan et al., "Federated Learning with Personalization Layers" (arXiv 1912.00818).

Each client trains the shared body and its own head together. Only the bodies are averaged.
"""

from simulator import option
from simulator.algorithms.personalised import PersonalHead


@option("algorithm=fedper")
class FedPer(PersonalHead):
    pass
