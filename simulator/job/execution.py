"""How a job's clients train: the size of a pack, the engine, and whether steps are captured."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from simulator.choices import Custom
from simulator.config.config import Config
from simulator.engine.central import most_ranks
from simulator.engine.loader import Loader
from simulator.engine.plan import Planner
from simulator.engine.stacked import trial
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.errors import ConfigError
from simulator.federation import packing
from simulator.job.model import TrialModel
from simulator.kernels import library
from simulator.notes import Notes
from simulator.runs.checkpoints import REVISION, Checkpoint
from simulator.runtime.devices import Devices
from simulator.runtime.precision import Precision

# With this many multiplications in one client's forward pass, its own kernels keep an accelerator busy.
BUSY_PRODUCTS = 4e9
# From this many units on, a CPU runs one client's fused LSTM faster than a stack cell by cell.
WIDE_LSTM = 96
# The most weights of a model that is tried for a kernel although nothing can be stacked.
LARGEST_ALONE = 10**6
ALONE = "a pack would hold one client, for this model, batch and cohort"


@dataclass(frozen=True)
class Execution:
    planner: Planner
    packer: packing.Packer
    stacking: StackingOptions | None
    """Of the stacked engine."""
    captures: bool
    central_ranks: int | None
    """If anything trains under DDP: the most ranks that its batch can feed."""
    revision: int
    """Of the arithmetic that the run began with, and goes on with."""

    @property
    def uses_kernels(self) -> bool:
        return self.stacking is not None and self.stacking.uses_kernels


class _Choice(NamedTuple):
    engine: Literal["stacked", "lanes", "serial"]
    pack_size: int
    stacking: StackingOptions | None = None
    captures: bool = False


def plan_execution(
    config: Config, model: TrialModel, cohort: int, devices: Devices, checkpoint: Checkpoint | None, notes: Notes
) -> tuple[Config, Execution]:
    central, revision = (
        model.algorithm.central(config.local, model.module),
        checkpoint.revision if checkpoint else REVISION,
    )
    no_kernels = _no_kernels_because(config, devices, checkpoint)
    engine, size, stacking, captures = _choose(config, devices, model, cohort, revision == 1, not no_kernels, notes)
    if not (stacking and stacking.uses_kernels):
        no_kernels = no_kernels or "there is none for this model with this engine and optimiser"
        if config.kernels is True:
            raise ConfigError(f"kernels=true: {no_kernels}. Use kernels=auto")
        if checkpoint and checkpoint.used_kernels and config.kernels == "auto":
            notes.warn(f"the run goes on without compiled kernels, which changes its rounding: {no_kernels}")
    cost = model.cost
    if stacking and stacking.compiles_chain and not model.algorithm.has_own_loss and config.privacy.name != "dp_sgd":
        cost = replace(cost, is_compiled=True)
    packer, ranks = packing.Packer(size, cost, engine != "serial"), central and most_ranks(*central, config.task)
    return replace(config, engine=engine, pack_size=size), Execution(
        model.planner, packer, stacking, captures, ranks, revision
    )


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


def _choose(
    config: Config,
    devices: Devices,
    model: TrialModel,
    cohort: int,
    is_first_revision: bool,
    has_kernels: bool,
    notes: Notes,
) -> _Choice:
    if config.capture is True and not devices.platform.graph_class:
        raise ConfigError(f"capture=true: the {devices.kind} has no graphs to capture. Use capture=auto")
    client = packing.client_bytes(model.cost, config.local, _batch(config, model))
    if config.pack_size != "auto":
        size = config.pack_size
    elif devices.kind == "cpu" or config.deterministic:
        size = packing.automatic_size(client, cohort, devices.kind == "cpu")
    else:
        ranks = config.world_size or (len(devices.ids) if config.nprocs == "auto" else config.nprocs)
        size = packing.wide_size(client, cohort, ranks)
    serial = _Choice("serial", 1 if config.pack_size == "auto" else size)

    by_default = devices.platform.captures_by_default and not is_first_revision
    captures = by_default if config.capture == "auto" else config.capture
    if reason := _serial_because(config, devices, model):
        if config.engine in ("stacked", "lanes") and model.algorithm.has_clients:
            raise ConfigError(f"engine={config.engine}: {reason}. Use engine=serial")
        if config.capture is True:
            raise ConfigError(f"capture=true: {reason}. Use capture=auto")
        if config.engine == "auto" and model.algorithm.has_clients:
            notes.info(f"not stacking, since {reason}")
        elif captures:
            notes.info(f"not capturing, since {reason}")
        return serial
    recurrent = [layer for layer in model.module.modules() if isinstance(layer, nn.RNNBase)]
    # cuDNN keeps one state for its dropout on each device, and seeds it by reading a value.
    has_own_dropout = any(layer.dropout and layer.num_layers > 1 for layer in recurrent)
    found = (
        "" if config.engine == "lanes" else _stacking(config, devices, model, min(size, cohort), captures, has_kernels)
    )
    if isinstance(found, StackingOptions):
        if is_first_revision and found.has_attention_dropout:
            found = replace(found, allow_padding=False)
        if not found.allow_padding:
            notes.info("padding might change this model's results, so only batches of equal size are stacked")
        may_apply = devices.platform.maps and not is_first_revision
        is_built_in = not isinstance(config.algorithm, Custom)
        stacking = replace(found, allow_apply=found.allow_apply and may_apply, trusts_losses=is_built_in)
        if stacking.compiles_chain and config.pack_size == "auto":
            size = packing.automatic_size(client, cohort, True, packing.WIDEST_COMPILED)
        return _Choice("stacked", size, stacking, captures)
    if config.engine == "stacked":
        raise ConfigError(f"engine=stacked: {found}. Use engine=serial")
    if found:
        notes.info(f"not stacking, since {found}")
    if has_own_dropout:
        reason = "no graph can hold the dropout inside a fused recurrent layer"
    elif config.capture == "auto" and client > packing.WIDE_BYTES:
        reason = "a graph would double the memory that so large a step takes"
    if captures and reason:
        if config.capture is True:
            raise ConfigError(f"capture=true: {reason}. Use capture=auto")
        notes.info(f"not capturing, since {reason}")
        captures = False
    return _Choice("lanes", size, None, captures) if captures or config.engine == "lanes" else serial


def _serial_because(config: Config, devices: Devices, model: TrialModel) -> str | None:
    """Why one model must be trained at a time by a torch optimiser, if it must."""
    if not model.algorithm.has_clients:
        return f"algorithm={config.algorithm.name} trains one model under DDP"
    if config.engine == "serial":
        return "engine=serial trains with a torch optimiser"
    if config.precision.serial_because:
        return config.precision.serial_because
    if config.local.fused:
        return "local.fused=true asks for an optimiser that steps one model"
    if config.engine == "auto" and devices.platform.may_saturate and config.precision.scaling == "dynamic":
        return "some of these devices report an overflow for a whole pack; on others, engine=stacked works"
    return None


def _stacking(
    config: Config, devices: Devices, model: TrialModel, width: int, has_lanes: bool, has_kernels: bool
) -> StackingOptions | str:
    """How to stack packs of `width` clients, or why not to."""
    is_alone = config.engine == "auto" and width < 2
    if config.engine == "auto":
        # The kernel for a chain of dense layers is fast for one client too.
        if is_alone and not (has_kernels and model.cost.products <= model.cost.weights <= LARGEST_ALONE):
            return ALONE
        if has_lanes and any(isinstance(layer, nn.RNNBase) for layer in model.module.modules()):
            return "a recurrent layer has fused kernels only for one client"
        lstms = [layer.hidden_size for layer in model.module.modules() if isinstance(layer, nn.LSTM)]
        if devices.kind == "cpu" and max(lstms, default=0) >= WIDE_LSTM:
            return "so wide an LSTM is faster in its fused kernel, which takes one client"
        if has_lanes and model.cost.products * _batch(config, model) >= BUSY_PRODUCTS:
            return "one client's step is large enough to keep the device busy"
    loader = Loader(model.planner.data, torch.device("cpu"))
    trainer = StackedTrainer(
        model.module, config.task, config.local, Precision(), loader, StackingOptions(False, False)
    )
    try:
        stacking = trial.check_stackable(trainer, model.x, model.y)
    except trial.Unstackable as error:
        return ALONE if is_alone else f"the model can't be stacked: {error}"
    if has_kernels:
        stacking = trial.with_kernels(trainer, stacking, model.x, model.y)
    is_chain = stacking.allow_chain and not model.algorithm.has_own_loss
    if is_alone and not (is_chain and stacking.compiles_chain):
        return ALONE
    if config.engine == "stacked" or is_chain or devices.platform.maps:
        return stacking
    return f"that needs torch.vmap here, which is not documented to work on the {devices.kind}"


def _batch(config: Config, model: TrialModel) -> int:
    """The largest that any client has."""
    return min(config.local.batch_size, int(np.diff(model.planner.data.offsets).max()))
