"""One file a method: the paper, the update rule, our departures, and then the code."""

from simulator.algorithms.algorithm import CustomAlgorithm
from simulator.algorithms.centralized import Centralized
from simulator.algorithms.fedavg import FedAvg
from simulator.algorithms.fedprox import FedProx

ALGORITHMS = {"fedavg": FedAvg, "fedprox": FedProx, "centralized": Centralized, "custom": CustomAlgorithm}
