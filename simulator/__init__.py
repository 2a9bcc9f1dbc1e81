"""fedstack: a federated-learning simulator that trains clients in stacks.

`run` trains from Python and gives a `Result`. `Algorithm`, with `Update`, `Mean`, `Sum`, `Gather` and `Models`, is for
writing a method, `Task` for a loss with its metrics, and `Callback` for watching a run. `Aggregator`, `Attack`,
`Compression`, `Partition`, `Selection` and `ServerOptimizer` are for components of your own. Bad input raises
`ConfigError`, and any other failure `RunError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from simulator.errors import ConfigError, RunError

if TYPE_CHECKING:
    from simulator.aggregation.attacks.attack import Attack
    from simulator.aggregation.compression import Compression
    from simulator.aggregation.rules.aggregator import Aggregator
    from simulator.aggregation.server import ServerOptimizer
    from simulator.algorithms.algorithm import Algorithm, SetupContext
    from simulator.algorithms.fedavg import FedAvg
    from simulator.api import Result, run
    from simulator.components import Context
    from simulator.data.partitions.custom import Partition
    from simulator.engine.batches import Batch
    from simulator.engine.gradients import StepGradient
    from simulator.engine.local_step import LocalStep
    from simulator.engine.weights import Weights, minus, norms, plus, times
    from simulator.evaluation.evaluator import Models
    from simulator.federation.federation import Federation
    from simulator.federation.messages import Gather, Mean, Sum, Update
    from simulator.federation.pack import Pack
    from simulator.federation.server_step import State
    from simulator.federation.workload import Workload
    from simulator.models.parts import input_of
    from simulator.population.graphs import Graph
    from simulator.population.selection import Selection
    from simulator.reports.frames import load_runs, report
    from simulator.runs.callbacks import Callback
    from simulator.tasks.custom import Task

__version__ = "0.3.0"
__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "Batch",
    "Callback",
    "Compression",
    "ConfigError",
    "Context",
    "FedAvg",
    "Federation",
    "Gather",
    "Graph",
    "LocalStep",
    "Mean",
    "Models",
    "Pack",
    "Partition",
    "Result",
    "RunError",
    "Selection",
    "ServerOptimizer",
    "SetupContext",
    "State",
    "StepGradient",
    "Sum",
    "Task",
    "Update",
    "Weights",
    "Workload",
    "input_of",
    "load_runs",
    "minus",
    "norms",
    "plus",
    "report",
    "run",
    "times",
]

_MODULES = {
    "aggregation.attacks.attack": "Attack",
    "aggregation.compression": "Compression",
    "aggregation.rules.aggregator": "Aggregator",
    "aggregation.server": "ServerOptimizer",
    "algorithms.algorithm": "Algorithm SetupContext",
    "algorithms.fedavg": "FedAvg",
    "api": "Result run",
    "data.partitions.custom": "Partition",
    "engine.batches": "Batch",
    "engine.gradients": "StepGradient",
    "engine.local_step": "LocalStep",
    "engine.weights": "Weights minus norms plus times",
    "evaluation.evaluator": "Models",
    "federation.federation": "Federation",
    "federation.messages": "Gather Mean Sum Update",
    "federation.pack": "Pack",
    "federation.server_step": "State",
    "federation.workload": "Workload",
    "models.parts": "input_of",
    "components": "Context",
    "population.graphs": "Graph",
    "population.selection": "Selection",
    "reports.frames": "load_runs report",
    "runs.callbacks": "Callback",
    "tasks.custom": "Task",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imported late, so that `fedstack --help` doesn't wait for torch."""
        if name not in _HOMES:
            raise AttributeError(f"module 'simulator' has no attribute {name!r}")
        importlib.import_module("simulator.runtime.autoload").defer_plugins()
        return getattr(importlib.import_module(f"simulator.{_HOMES[name]}"), name)
