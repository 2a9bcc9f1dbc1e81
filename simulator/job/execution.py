"""How a job's clients train: the size of a pack, the engine, and whether steps are captured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from simulator.config.config import Config
from simulator.engine.cost import Cost
from simulator.engine.stacked import trial
from simulator.engine.stacked.trainer import StackingOptions
from simulator.errors import ConfigError
from simulator.federation import packing
from simulator.runtime.devices import Devices

# With this many multiplications in one client's forward pass, its own kernels keep an accelerator busy.
BUSY_PRODUCTS = 4e9


@dataclass(frozen=True)
class Execution:
    engine: Literal["stacked", "lanes", "serial"]
    pack_size: int
    stacking: StackingOptions | None = None
    """Of the stacked engine."""
    captures: bool = False


@dataclass(frozen=True)
class Candidate:
    """The model that is to be trained, and how much of it."""

    module: nn.Module
    cost: Cost
    batch: int
    """The largest that any client has."""
    cohort: int
    examine: Callable[[], StackingOptions]
    """The trial of stacking it."""


def choose_execution(
    config: Config, devices: Devices, model: Candidate, is_first_revision: bool, notes: list[str]
) -> Execution:
    """A run of the first revision goes on with the arithmetic that it began with."""
    if config.capture is True and not devices.platform.graph_class:
        raise ConfigError(f"capture=true: the {devices.kind} has no graphs to capture. Use capture=auto")
    client = packing.client_bytes(model.cost, config.local, model.batch)
    if config.pack_size != "auto":
        size = config.pack_size
    elif devices.kind == "cpu" or config.deterministic:
        size = packing.automatic_size(client, model.cohort, devices.kind == "cpu")
    else:
        ranks = config.world_size or (len(devices.ids) if config.nprocs == "auto" else config.nprocs)
        size = packing.wide_size(client, model.cohort, ranks)
    serial = Execution("serial", 1 if config.pack_size == "auto" else size)

    by_default = devices.platform.captures_by_default and not is_first_revision
    captures = by_default if config.capture == "auto" else config.capture
    if reason := _serial_because(config, devices):
        if config.engine in ("stacked", "lanes") and config.algorithm.build().has_clients:
            raise ConfigError(f"engine={config.engine}: {reason}. Use engine=serial")
        if config.capture is True:
            raise ConfigError(f"capture=true: {reason}. Use capture=auto")
        if config.engine == "auto" and config.algorithm.build().has_clients:
            notes.append(f"not stacking, since {reason}")
        elif captures:
            notes.append(f"not capturing, since {reason}")
        return serial
    if config.engine == "lanes":
        return Execution("lanes", size, None, captures)

    found = _stacking(config, devices, model, min(size, model.cohort), captures)
    if isinstance(found, StackingOptions):
        if not found.allow_padding:
            notes.append("padding might change this model's results, so only batches of equal size are stacked")
        may_apply = devices.platform.maps and not is_first_revision
        return Execution("stacked", size, replace(found, allow_apply=found.allow_apply and may_apply), captures)
    if config.engine == "stacked":
        raise ConfigError(f"engine=stacked: {found}. Use engine=serial")
    notes.append(f"not stacking, since {found}")
    if captures and config.capture == "auto" and client > packing.WIDE_BYTES:
        notes.append("not capturing, since a graph would double the memory that so large a step takes")
        return serial
    return Execution("lanes", size, None, True) if captures else serial


def _serial_because(config: Config, devices: Devices) -> str | None:
    """Why one model must be trained at a time by a torch optimiser, if it must."""
    if not config.algorithm.build().has_clients:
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


def _stacking(config: Config, devices: Devices, model: Candidate, width: int, has_lanes: bool) -> StackingOptions | str:
    """How to stack packs of `width` clients, or why not to."""
    if config.engine == "auto":
        if width < 2:
            return "a pack would hold one client, for this model, batch and cohort"
        if has_lanes and any(isinstance(layer, nn.RNNBase) for layer in model.module.modules()):
            return "a recurrent layer has fused kernels only for one client"
        if has_lanes and model.cost.products * model.batch >= BUSY_PRODUCTS:
            return "one client's step is large enough to keep the device busy"
    try:
        stacking = model.examine()
    except trial.Unstackable as error:
        return f"the model can't be stacked: {error}"
    is_chain = stacking.allow_chain and not config.algorithm.build().has_own_loss
    if config.engine == "stacked" or is_chain or devices.platform.maps:
        return stacking
    return f"that needs torch.vmap here, which is not documented to work on the {devices.kind}"
