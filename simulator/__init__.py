"""fedstack: a federated-learning simulator that trains clients in stacks.

`run` trains from Python and gives a `Result`. `Algorithm`, with `Update`, `Mean`, `Sum`, `Gather` and `Models`, is for
writing a method, `Task` for a loss with its metrics, and `Callback` for watching a run. `Aggregator`, `Attack`,
`Compression`, `Partition`, `Selection` and `ServerOptimizer` are for components of your own. Bad input raises
`ConfigError`, and any other failure `RunError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simulator.aggregation.attacks.attack import Attack as Attack
    from simulator.aggregation.compression import Compression as Compression
    from simulator.aggregation.rules.aggregator import Aggregator as Aggregator
    from simulator.aggregation.server import ServerOptimizer as ServerOptimizer
    from simulator.algorithms.fedavg import FedAvg as FedAvg
    from simulator.api import Result as Result, run as run
    from simulator.choices import (
        Choice as Choice,
        Count as Count,
        NotNegative as NotNegative,
        Positive as Positive,
        Range as Range,
        Whole as Whole,
        derived as derived,
        option as option,
    )
    from simulator.components import Context as Context
    from simulator.data.partitions.custom import Partition as Partition
    from simulator.engine.batches import Batch as Batch
    from simulator.engine.gradients import StepGradient as StepGradient
    from simulator.engine.local import LocalConfig as LocalConfig
    from simulator.engine.local_step import LocalStep as LocalStep
    from simulator.engine.weights import (
        Weights as Weights,
        holding as holding,
        minus as minus,
        norms as norms,
        plus as plus,
        times as times,
    )
    from simulator.errors import ConfigError as ConfigError, RunError as RunError, require as require
    from simulator.evaluation.evaluator import Models as Models
    from simulator.federation.federation import Federation as Federation
    from simulator.federation.messages import Gather as Gather, Mean as Mean, Sum as Sum, Update as Update
    from simulator.federation.pack import Pack as Pack
    from simulator.federation.server_step import State as State
    from simulator.federation.workload import Workload as Workload
    from simulator.interface.algorithm import Algorithm as Algorithm
    from simulator.interface.context import SetupContext as SetupContext
    from simulator.models.architecture import Architecture as Architecture
    from simulator.models.parts import batch_norms as batch_norms, input_of as input_of, output_of as output_of
    from simulator.population.cohort import Cohort as Cohort
    from simulator.population.graphs import Graph as Graph
    from simulator.population.selection import Selection as Selection
    from simulator.population.system import SystemConfig as SystemConfig
    from simulator.reports.frames import load_runs as load_runs, report as report
    from simulator.runs.callbacks import Callback as Callback
    from simulator.tasks.custom import Task as Task

__version__ = "0.3.0"
_MODULES = {
    "aggregation.attacks.attack": "Attack",
    "aggregation.compression": "Compression",
    "aggregation.rules.aggregator": "Aggregator",
    "aggregation.server": "ServerOptimizer",
    "algorithms.fedavg": "FedAvg",
    "api": "Result run",
    "choices": "Choice Count NotNegative Positive Range Whole derived option",
    "components": "Context",
    "data.partitions.custom": "Partition",
    "engine.batches": "Batch",
    "engine.gradients": "StepGradient",
    "engine.local": "LocalConfig",
    "engine.local_step": "LocalStep",
    "engine.weights": "Weights holding minus norms plus times",
    "errors": "ConfigError RunError require",
    "evaluation.evaluator": "Models",
    "federation.federation": "Federation",
    "federation.messages": "Gather Mean Sum Update",
    "federation.pack": "Pack",
    "federation.server_step": "State",
    "federation.workload": "Workload",
    "interface.algorithm": "Algorithm",
    "interface.context": "SetupContext",
    "models.architecture": "Architecture",
    "models.parts": "batch_norms input_of output_of",
    "population.cohort": "Cohort",
    "population.graphs": "Graph",
    "population.selection": "Selection",
    "population.system": "SystemConfig",
    "reports.frames": "load_runs report",
    "runs.callbacks": "Callback",
    "tasks.custom": "Task",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        """Imported late, so that `fedstack --help` doesn't wait for torch."""
        if name not in _HOMES:
            raise AttributeError(f"module 'simulator' has no attribute {name!r}")
        importlib.import_module("simulator.runtime.autoload").defer_plugins()
        return getattr(importlib.import_module(f"simulator.{_HOMES[name]}"), name)
