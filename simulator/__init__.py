"""fedstack: a federated-learning simulator that trains clients in stacks.

`run` trains from Python and gives a `Result`. `Algorithm`, with `Update`, `Mean`, `Sum`, `Gather` and `Models`, is for
writing a method, `Task` for a loss with its metrics, and `Callback` for watching a run. `Aggregator`, `Attack`,
`Compression`, `Partition`, `Selection` and `ServerOptimizer` are for components of your own. Bad input raises
`ConfigError`, and any other failure `RunError`.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from simulator.components.attacks.attack import Attack as Attack
    from simulator.components.compression import Compression as Compression
    from simulator.components.rules.aggregator import Aggregator as Aggregator
    from simulator.components.server import ServerOptimizer as ServerOptimizer
    from simulator.custom import Context as Context
    from simulator.data.partitions.custom import Partition as Partition
    from simulator.data.streams import Stream as Stream
    from simulator.data.tensors import Padded as Padded, map_tensors as map_tensors
    from simulator.engine.batches.batch import Batch as Batch
    from simulator.engine.local import LocalConfig as LocalConfig
    from simulator.engine.step.gradients import StepGradient as StepGradient
    from simulator.engine.step.hook import LocalStep as LocalStep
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
    from simulator.interface import Algorithm as Algorithm, SetupContext as SetupContext
    from simulator.models.architecture import Architecture as Architecture
    from simulator.models.networks.parties import Parties as Parties
    from simulator.models.parts import batch_norms as batch_norms, input_of as input_of, output_of as output_of
    from simulator.population.clock import SystemConfig as SystemConfig
    from simulator.population.cohort import Cohort as Cohort
    from simulator.population.graphs import Graph as Graph
    from simulator.population.selection import Selection as Selection
    from simulator.reports.frames import load_runs as load_runs, report as report
    from simulator.runs.callbacks import Callback as Callback
    from simulator.tasks.custom import Task as Task

__version__ = "0.3.0"
# The imports above are the one list of the public names.
_HOMES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and str(node.module).startswith("simulator.")
    for alias in node.names
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        """Imported late, so that `fedstack --help` doesn't wait for torch."""
        if name not in _HOMES:
            raise AttributeError(f"module 'simulator' has no attribute {name!r}")
        importlib.import_module("simulator.runtime.autoload").defer_plugins()
        return getattr(importlib.import_module(_HOMES[name]), name)
