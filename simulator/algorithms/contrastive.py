"""Federated SimCLR and SimSiam: FedAvg on the losses of `tasks/contrastive.py`.

The backbone, the projector and SimSiam's predictor are all averaged, by samples held.
"""

from simulator import FedAvg, option


@option("algorithm=simclr")
class FedSimClr(FedAvg):
    task = "simclr"


@option("algorithm=simsiam")
class FedSimSiam(FedAvg):
    task = "simsiam"
