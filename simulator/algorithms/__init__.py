"""One file a method: the paper, the update rule, our departures, and then the code."""

from simulator.algorithms.algorithm import CustomAlgorithm
from simulator.algorithms.centralized import Centralized
from simulator.algorithms.contrastive import FedSimClr, FedSimSiam
from simulator.algorithms.ditto import Ditto
from simulator.algorithms.fedavg import FedAvg
from simulator.algorithms.fedbn import FedBn
from simulator.algorithms.fedbuff import FedBuff
from simulator.algorithms.feddct import FedDct
from simulator.algorithms.feddyn import FedDyn
from simulator.algorithms.fedgc import FedGc
from simulator.algorithms.fedgkt import FedGkt
from simulator.algorithms.fednova import FedNova
from simulator.algorithms.fedpac import FedPac
from simulator.algorithms.fedper import FedPer
from simulator.algorithms.fedprox import FedProx
from simulator.algorithms.fedrep import FedRep
from simulator.algorithms.local import LocalOnly
from simulator.algorithms.moon import Moon
from simulator.algorithms.scaffold import Scaffold

ALGORITHMS = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedpac": FedPac,
    "fedgkt": FedGkt,
    "feddct": FedDct,
    "simclr": FedSimClr,
    "simsiam": FedSimSiam,
    "fedgc": FedGc,
    "local": LocalOnly,
    "centralized": Centralized,
    "fedper": FedPer,
    "fedrep": FedRep,
    "fedbn": FedBn,
    "ditto": Ditto,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "feddyn": FedDyn,
    "moon": Moon,
    "fedbuff": FedBuff,
    "custom": CustomAlgorithm,
}
