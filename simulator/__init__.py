"""fedstack: a federated-learning simulator that trains clients in stacks.

`run` trains from Python and gives a `Result`. `Algorithm`, with `Update`, `Mean`, `Sum`, `Gather` and `Models`, is for
writing a method, `Task` for a loss with its metrics, and `Callback` for watching a run. `Aggregator`, `Attack`,
`Compression`, `Partition` and `ServerOptimizer` are for parts of your own. Bad input raises `ConfigError`, and any
other failure `RunError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from simulator.errors import ConfigError, RunError

if TYPE_CHECKING:
    from simulator.aggregation.attacks.attack import Attack
    from simulator.aggregation.compression import Compression
    from simulator.aggregation.rules.aggregator import Aggregator
    from simulator.aggregation.server import ServerOptimizer
    from simulator.algorithms.algorithm import Algorithm
    from simulator.api import Result, run
    from simulator.data.partitions.custom import Partition
    from simulator.evaluation.evaluator import Models
    from simulator.federation.messages import Gather, Mean, Sum, Update
    from simulator.reports.frames import load_runs, report
    from simulator.runs.callbacks import Callback
    from simulator.tasks.custom import Task

__version__ = "0.1.0"
__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "Callback",
    "Compression",
    "ConfigError",
    "Gather",
    "Mean",
    "Models",
    "Partition",
    "Result",
    "RunError",
    "ServerOptimizer",
    "Sum",
    "Task",
    "Update",
    "load_runs",
    "report",
    "run",
]

_HOMES = {"Algorithm": "algorithms.algorithm", "Callback": "runs.callbacks", "Models": "evaluation.evaluator"}
_HOMES |= {"Task": "tasks.custom", "Partition": "data.partitions.custom", "ServerOptimizer": "aggregation.server"}
_HOMES |= {"Aggregator": "aggregation.rules.aggregator", "Attack": "aggregation.attacks.attack"}
_HOMES |= {"Compression": "aggregation.compression"}
_HOMES |= dict.fromkeys(["Result", "run"], "api") | dict.fromkeys(
    ["Gather", "Mean", "Sum", "Update"], "federation.messages"
)
_HOMES |= dict.fromkeys(["load_runs", "report"], "reports.frames")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imported late, so that `fedstack --help` doesn't wait for torch."""
        if name not in _HOMES:
            raise AttributeError(f"module 'simulator' has no attribute {name!r}")
        importlib.import_module("simulator.runtime.autoload").defer_plugins()
        return getattr(importlib.import_module(f"simulator.{_HOMES[name]}"), name)
