"""Federated SimCLR and SimSiam: FedAvg on the losses of `tasks/contrastive.py`, with the stragglers' work kept.

The backbone, the projector and SimSiam's predictor are all averaged, by samples held.
"""

from dataclasses import dataclass

from simulator.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedSimClr(FedAvg):
    task, partial_work = "simclr", "keep"


@dataclass(frozen=True)
class FedSimSiam(FedAvg):
    task, partial_work = "simsiam", "keep"
