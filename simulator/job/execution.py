"""How a job's clients train: the engine, the size of a pack, and whether steps are compiled or captured."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from simulator.choices import Custom
from simulator.config.config import Config
from simulator.engine.batches.plan import Planner
from simulator.engine.ddp import most_ranks
from simulator.engine.stacked.tables import Tables
from simulator.engine.stacked.trainer import Stacking, tracer_of
from simulator.engine.stacked.trial import Findings, try_recording
from simulator.errors import ConfigError
from simulator.federation import packing
from simulator.job.model import TrialModel
from simulator.job.resume import PreviousRun
from simulator.kernels import library
from simulator.models.modes import held_layers
from simulator.notes import Notes, some
from simulator.record.draws import NotRecordable
from simulator.runs import folder
from simulator.runs.checkpoints import Checkpoint
from simulator.runtime.devices import Devices

# With this many multiplications in one client's forward pass, its own kernels keep an accelerator busy.
BUSY_PRODUCTS = 4e9
# From this many units on, a CPU runs one client's fused LSTM faster than a stack cell by cell.
WIDE_LSTM = 96


@dataclass(frozen=True)
class Execution:
    planner: Planner
    packer: packing.Packer
    stacking: Stacking | None
    """None for the serial engine."""
    central_ranks: int | None
    """If anything trains under DDP: the most ranks that its batch can feed."""
    pools_in_kernel: bool
    is_chosen_anew: bool
    """Whether a resumed run has been given another engine than it had."""

    @property
    def uses_kernels(self) -> bool:
        return self.stacking is not None and self.stacking.kernels

    @property
    def captures(self) -> bool:
        return self.stacking is not None and self.stacking.captures


def plan_execution(
    config: Config, model: TrialModel, cohort: int, devices: Devices, previous: PreviousRun | None, notes: Notes
) -> tuple[Config, Execution]:
    if config.capture is True and not devices.platform.graph_class:
        raise ConfigError(f"capture=true: the {devices.kind} has no graphs to capture. Use capture=auto")
    if held := held_layers(model.module):
        notes.info(f"the model came with {some(held)} in evaluation mode, which training leaves so")
    checkpoint, cost = previous.checkpoint if previous else None, model.cost
    central, client = model.algorithm.central(config.local, model.module), _client_bytes(config, model)
    is_forced = config.engine != "auto" and not _was_automatic(config, previous)
    no_kernels = _no_kernels_because(config, devices, checkpoint)
    size, widest = _pack_size(config, devices, client, cohort), _widest_step(config, devices, model, client)

    found = _serial_because(config, devices, model) or _tried(config, devices, model, not no_kernels, is_forced)
    if isinstance(found, str):
        _say_why_not(config, devices, model, found, is_forced, notes)
        stacking, found, no_kernels = None, Findings(), no_kernels or "the serial engine has none"
        config = replace(config, engine="serial", pack_size=1 if config.pack_size == "auto" else size)
    else:
        tables = tuple(filter(None, (each.fitted(model.planner.data) for each in found.tables)))
        if sends_rows := bool(tables) and _only_adds_updates(config, model, tables):
            whole = ((model.module.get_parameter(name), each.rows) for each in tables for name in each.names)
            client -= 4 * (2 + len(config.local.moments)) * sum((len(w) - rows) * w.shape[1] for w, rows in whole)
            size, widest = _pack_size(config, devices, client, cohort), _widest_step(config, devices, model, client)
        if (
            found.compiles
            and not (model.planner.data.is_ragged or model.algorithm.has_own_loss)
            and config.privacy.name != "dp_sgd"
        ):
            cost = replace(cost, is_compiled=True)
            if config.pack_size == "auto":
                size = packing.automatic_size(client, cohort, True, packing.WIDEST_COMPILED)
        width = min(size, widest)
        in_lanes = config.engine == "lanes" or (width < size and devices.platform.is_asynchronous)
        config = replace(config, engine="lanes" if in_lanes else "stacked", pack_size=size)
        stacking = Stacking(
            width,
            kernels=not no_kernels,
            captures=_captures(config, devices, client, notes),
            requires_capture=config.capture is True,
            in_lanes=in_lanes,
            is_forced=is_forced,
            retraces=isinstance(config.algorithm, Custom),
            products=cost.products,
            has_front=found.has_front,
            tables=tables,
            sends_rows=sends_rows,
        )
    if no_kernels and config.kernels is True:
        raise ConfigError(f"kernels=true: {no_kernels}. Use kernels=auto")
    if no_kernels and checkpoint and checkpoint.used_kernels and config.kernels == "auto":
        notes.warn(f"the run goes on without compiled kernels, which changes its rounding: {no_kernels}")
    elif stacking and no_kernels and no_kernels == library.missing_because():
        notes.info(f"running more slowly, without compiled kernels, since {no_kernels}")
    sizes = packing.sample_sizes(model.planner.data, config.local.batch_size if config.model.packs else None)
    return config, Execution(
        model.planner,
        packing.Packer(int(config.pack_size), cost, stacking is not None and stacking.width > 1, sizes),
        stacking,
        central and most_ranks(*central, config.task),
        found.pools_in_kernel,
        is_chosen_anew=checkpoint is not None and checkpoint.manifest["config"]["engine"] != config.engine,
    )


def _only_adds_updates(config: Config, model: TrialModel, tables: tuple[Tables, ...]) -> bool:
    """Whether every update can hold just the touched rows, and nothing but their sum will see it."""
    components = config.attack.name, config.privacy.name, config.compression.name, config.forget.name
    is_plain = set(components) == {"none"} and config.aggregator.is_mean and not model.planner.data.augmentation.names
    decays = any(config.local.decay(name) for each in tables for name in each.names)
    return is_plain and not decays and config.algorithm.name in ("fedavg", "fedprox")


def _was_automatic(config: Config, previous: PreviousRun | None) -> bool:
    """Whether the engine in a saved config is what `auto` chose, and not what the user typed."""
    if previous is None or "engine" not in folder.start_of(previous.path).get("automatic", []):
        return False
    saved = previous.checkpoint.manifest["config"] if previous.checkpoint else previous.config
    return saved is not None and saved["engine"] == config.engine


def _client_bytes(config: Config, model: TrialModel) -> int:
    return packing.client_bytes(model.cost, config.local, _batch(config, model))


def _batch(config: Config, model: TrialModel) -> int:
    """The largest that any client has."""
    return min(config.local.batch_size, int(np.diff(model.planner.data.offsets).max()))


def _pack_size(config: Config, devices: Devices, client: int, cohort: int) -> int:
    if config.pack_size != "auto":
        return config.pack_size
    if devices.kind == "cpu" or config.deterministic:
        return packing.automatic_size(client, cohort, devices.kind == "cpu")
    ranks = config.world_size or (len(devices.ids) if config.nprocs == "auto" else config.nprocs)
    return packing.wide_size(client, cohort, ranks)


def _widest_step(config: Config, devices: Devices, model: TrialModel, client: int) -> int:
    """The most clients of so many bytes in one step."""
    batch = _batch(config, model)
    if config.engine == "lanes":
        return 1
    if devices.platform.is_asynchronous:
        return 1 if config.engine == "auto" and model.cost.products * batch >= BUSY_PRODUCTS else sys.maxsize
    units = [layer.hidden_size for layer in model.module.modules() if isinstance(layer, nn.LSTM)]
    if max(units, default=0) >= WIDE_LSTM or model.cost.outweighs_calls(batch):
        return 1
    return packing.widest_step(client)


def _no_kernels_because(config: Config, devices: Devices, checkpoint: Checkpoint | None) -> str | None:
    if config.kernels is False:
        return "kernels=false"
    if not devices.platform.runs_our_kernels or config.precision.dtype is not None:
        return "they are for float32 on a CPU"
    if config.kernels == "auto" and checkpoint and not checkpoint.used_kernels:
        return "the run began without them"
    if config.kernels == "auto" and config.threads > 1:
        return "they use one thread"
    return library.missing_because()


def _serial_because(config: Config, devices: Devices, model: TrialModel) -> str | None:
    """Why one model must be trained at a time by a torch optimiser, if it must."""
    if not model.algorithm.has_clients:
        return f"algorithm={config.algorithm.name} trains one model under DDP"
    if config.engine == "serial":
        return "engine=serial trains with a torch optimiser"
    if config.model.packs:
        return "each batch's texts are packed end to end, which saves more"
    if config.precision.serial_because:
        return config.precision.serial_because
    if config.local.fused:
        return "local.fused=true asks for an optimiser that steps one model"
    if config.engine == "auto" and devices.platform.may_saturate and config.precision.scaling == "dynamic":
        return "some of these devices report an overflow for a whole pack; on others, engine=stacked works"
    return None


def _tried(config: Config, devices: Devices, model: TrialModel, kernels: bool, is_forced: bool) -> Findings | str:
    """What the trial finds, or why to train serially. No accelerator is open yet, so its precision is tried later."""
    dtype = config.precision.dtype if devices.kind == "cpu" else None
    tracer = tracer_of(model.module, config.task, torch.device("cpu"), dtype, 1, kernels)
    try:
        found = try_recording(tracer, config.task, model.x, model.y)
    except NotRecordable as reason:
        is_called = config.engine == "lanes" and is_forced
        return Findings() if is_called else f"the model can't be stacked: {reason}"
    if config.engine != "auto" or devices.platform.maps or (found.is_dense and not model.algorithm.has_own_loss):
        return found
    return f"that needs torch.vmap here, which is not documented to work on the {devices.kind}"


def _say_why_not(
    config: Config, devices: Devices, model: TrialModel, reason: str, is_forced: bool, notes: Notes
) -> None:
    if is_forced and config.engine != "serial" and model.algorithm.has_clients:
        raise ConfigError(f"engine={config.engine}: {reason}. Use engine=serial")
    if config.capture is True:
        raise ConfigError(f"capture=true: {reason}. Use capture=auto")
    if config.engine != "serial" and model.algorithm.has_clients:
        notes.info(f"not stacking, since {reason}")
    elif config.capture == "auto" and devices.platform.captures_by_default:
        notes.info(f"not capturing, since {reason}")


def _captures(config: Config, devices: Devices, client: int, notes: Notes) -> bool:
    if config.capture != "auto":
        return config.capture
    if devices.platform.captures_by_default and client > packing.WIDE_BYTES:
        notes.info("not capturing, since a graph would double the memory that so large a step takes")
        return False
    return devices.platform.captures_by_default
