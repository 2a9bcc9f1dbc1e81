"""One file a method: the paper, the update rule, our departures, and then the code."""

from simulator.algorithms.centralized import Centralized
from simulator.algorithms.contrastive import FedSimClr, FedSimSiam
from simulator.algorithms.ditto import Ditto
from simulator.algorithms.fedavg import FedAvg
from simulator.algorithms.fedbabu import FedBabu
from simulator.algorithms.fedbn import FedBn
from simulator.algorithms.fedbuff import FedBuff
from simulator.algorithms.feddct import FedDct
from simulator.algorithms.feddf import FedDf
from simulator.algorithms.feddyn import FedDyn
from simulator.algorithms.fedex_lora import FedExLora
from simulator.algorithms.fedgc import FedGc
from simulator.algorithms.fedgkt import FedGkt
from simulator.algorithms.fedlc import FedLc
from simulator.algorithms.fednova import FedNova
from simulator.algorithms.fedpac import FedPac
from simulator.algorithms.fedper import FedPer
from simulator.algorithms.fedproto import FedProto
from simulator.algorithms.fedprox import FedProx
from simulator.algorithms.fedrep import FedRep
from simulator.algorithms.fedsam import FedSam
from simulator.algorithms.ffa_lora import FfaLora
from simulator.algorithms.gossip import Gossip
from simulator.algorithms.heterofl import HeteroFl
from simulator.algorithms.hierarchical import Hierarchical
from simulator.algorithms.ifca import Ifca
from simulator.algorithms.local import LocalOnly
from simulator.algorithms.moon import Moon
from simulator.algorithms.per_fedavg import PerFedAvg
from simulator.algorithms.pfedme import PFedMe
from simulator.algorithms.power_of_choice import PowerOfChoice
from simulator.algorithms.qfedavg import QFedAvg
from simulator.algorithms.scaffold import Scaffold
from simulator.algorithms.splitfed import SplitFed
from simulator.interface.algorithm import CustomAlgorithm
from simulator.population.selection import CustomSelection, Uniform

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
    "fedsam": FedSam,
    "fedlc": FedLc,
    "per_fedavg": PerFedAvg,
    "pfedme": PFedMe,
    "fedbabu": FedBabu,
    "fedproto": FedProto,
    "heterofl": HeteroFl,
    "feddf": FedDf,
    "ifca": Ifca,
    "gossip": Gossip,
    "hierarchical": Hierarchical,
    "splitfed": SplitFed,
    "ffa_lora": FfaLora,
    "fedex_lora": FedExLora,
    "qfedavg": QFedAvg,
    "custom": CustomAlgorithm,
}

SELECTIONS = {"uniform": Uniform, "power_of_choice": PowerOfChoice, "custom": CustomSelection}
