"""Whether a job stacks its clients."""

from torch import Tensor

from simulator.config import Config
from simulator.engine.stacked import trial
from simulator.engine.stacked.trainer import Liberties, StackedTrainer
from simulator.errors import ConfigError
from simulator.runtime.devices import Devices


def choose_engine(
    config: Config, devices: Devices, width: int, trainer: StackedTrainer, x: Tensor, y: Tensor, notes: list[str]
) -> Liberties | None:
    """How to stack packs of `width` clients, or None for the serial engine. `trainer` is tried on `x` and `y`."""
    if config.engine == "serial":
        return None
    reason = config.precision.serial_because
    if reason is None and config.local.fused:
        reason = "local.fused=true asks for an optimiser that steps one model"
    if reason is None and config.engine == "auto" and width < 2:
        reason = "a pack would hold one client, for this model, batch and cohort"
    may_saturate = devices.platform.may_saturate and config.precision.scaling == "dynamic"
    if reason is None and config.engine == "auto" and may_saturate:
        reason = "some of these devices report an overflow for a whole pack; on others, engine=stacked works"
    if reason is None:
        try:
            liberties = trial.examine(trainer, x, y)
        except trial.Unstackable as error:
            reason = f"the model can't be stacked: {error}"
        else:
            if (
                config.engine == "stacked"
                or (liberties.chains and not config.algorithm.build().has_own_loss)
                or devices.platform.maps
            ):
                if not liberties.pads:
                    notes.append("padding might change this model's results, so only batches of equal size are stacked")
                return liberties
            reason = f"that needs torch.vmap here, which is not documented to work on the {devices.kind}"
    if config.engine == "stacked":
        raise ConfigError(f"engine=stacked: {reason}. Use engine=serial")
    notes.append(f"not stacking, since {reason}")
    return None
