"""The trial at start-up: what the record of a few samples says of a model, before any rank has started."""

from dataclasses import dataclass

import torch
from torch import Tensor

from simulator.data.tensors import Tensors, cloned, count_of, picked
from simulator.engine.batches.batch import Batch
from simulator.engine.stacked.fronts import front_of
from simulator.engine.stacked.passes import RecordedPasses
from simulator.engine.stacked.tables import Tables, find_tables
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.step.gradients import Gradients
from simulator.engine.step.options import FitOptions
from simulator.errors import ConfigError, is_out_of_memory, one_line
from simulator.kernels.compiling import has_kernels
from simulator.record.batching import is_dense
from simulator.tasks.task import TaskChoice

SAMPLES = 4


@dataclass(frozen=True)
class Findings:
    """They guide the choice of an engine. Every step is recorded and judged anew, at its own shape, on its device."""

    is_dense: bool = False
    compiles: bool = False
    pools_in_kernel: bool = False
    has_front: bool = False
    tables: tuple[Tables, ...] = ()


def try_recording(tracer: Tracer, task: TaskChoice, x: Tensors, y: Tensors) -> Findings:
    """Raises NotRecordable, or ConfigError for a model that can't train at all."""
    layout, passes, places = tracer.eager.layout, RecordedPasses(tracer), torch.zeros(1, count_of(x), dtype=torch.long)
    batch = Batch(picked(cloned(x), None), picked(y, None), places, places, task.losses)
    shares = torch.full(places.shape, 1 / count_of(x))
    arguments = layout.stacked(layout.copy(), 1), batch, FitOptions(0.0), shares, layout.parameters
    tracer.eager.module.train()
    before, records = tracer.python_state(), []
    try:
        tracer.eager.backward(*arguments, Gradients())
    except Exception as error:
        if isinstance(error, ConfigError) or is_out_of_memory(error):
            raise
        raise ConfigError(f"model: fails in training mode: {one_line(error)}") from error
    before.undo()

    def signature() -> str:
        records.append(passes.traced(*arguments))
        return records[-1][0].signature()

    tracer.signature(signature, ())
    record = passes.rewritten(*records[-1], batch)
    graph, forward, (features, _) = record.graph, record.forward, passes.samples_in(record.graph, batch)
    weights = dict(zip(graph.inputs, layout.parameters, strict=False))
    tables = find_tables(forward, weights, features[0]) if isinstance(x, Tensor) else ()
    pools = any(call.name == "convolve_and_pool" for call in graph.calls)
    return Findings(
        is_dense(graph),
        tracer.kernels and has_kernels(graph),
        pools,
        front_of(forward, features, tracer.eager.module) is not None,
        tables,
    )
