"""Federated SimCLR and SimSiam: FedAvg on the losses of `tasks/contrastive.py`.

The backbone, the projector and SimSiam's predictor are all averaged, by samples held.
"""

from dataclasses import dataclass

from simulator import FedAvg


@dataclass(frozen=True)
class FedSimClr(FedAvg):
    task = "simclr"


@dataclass(frozen=True)
class FedSimSiam(FedAvg):
    task = "simsiam"
