"""The precision of training's forward and backward passes. Weights, updates and evaluation stay in float32."""

from typing import ClassVar, Literal

import torch
from torch import nn

from simulator.choices import Choice, option
from simulator.errors import ConfigError, require
from simulator.runtime.amp import ApexTraining, NativeTraining, OptimizerSpec, load_amp, native_setting
from simulator.runtime.devices import Devices, describe
from simulator.runtime.platforms import platform_of

# Where a dynamic scale starts. The usual 2**16 overflows at once with small batches, and a client that takes a few
# steps in its whole life can't afford to skip them.
FIRST_SCALE = 2.0**12


class Unsupported(ConfigError):
    """A device lacks what a precision needs."""


@option("precision=fp32")
class Precision(Choice):
    dtype: ClassVar[torch.dtype | None] = None
    """What autocast computes in."""

    @property
    def scaling(self) -> float | Literal["dynamic"] | None:
        return None

    def check(self, devices: Devices) -> None:
        """Refuse what this kind of device can't do, without opening one."""

    def check_claimed(self, device: torch.device, stacked: bool) -> None:
        """Refuse what this very device can't do."""
        platform = platform_of(device)
        # Autocast would only warn, and train in float32.
        if self.dtype is torch.bfloat16 and not platform.has_bf16():
            raise Unsupported(f"precision=bf16: {describe(device)} has no bfloat16; use precision=fp16")
        if stacked and self.scaling == "dynamic" and platform.saturates():
            raise Unsupported(
                f"engine=stacked: {describe(device)} reports an overflow for a whole pack, not for one client. "
                "Use engine=serial, or a static precision.loss_scale"
            )

    @property
    def serial_because(self) -> str | None:
        """Why clients can't be stacked in this precision, if they can't."""
        return None

    def training(self, module: nn.Module, spec: OptimizerSpec, device: torch.device) -> NativeTraining:
        return NativeTraining(module, spec, device, self.dtype)


@option("precision=bf16")
class Bf16(Precision):
    dtype = torch.bfloat16


@option("precision=fp16")
class Fp16(Precision):
    loss_scale: float | Literal["dynamic"]

    dtype = torch.float16
    shared = ("loss_scale",)

    def __post_init__(self) -> None:
        scale, expectation = self.loss_scale, "dynamic (which older scripts write as -1) or above 0"
        require(scale == "dynamic" or scale > 0, "precision.loss_scale", scale, expectation)

    @property
    def scaling(self) -> float | Literal["dynamic"] | None:
        return self.loss_scale


@option("precision=apex")
class Apex(Fp16):
    opt_level: Literal["O0", "O1", "O2"]

    @property
    def scaling(self) -> float | Literal["dynamic"] | None:
        return None if (self.opt_level, self.loss_scale) == ("O0", "dynamic") else self.loss_scale

    def check(self, devices: Devices) -> None:
        load_amp(self.opt_level)
        if devices.kind == "cpu":
            raise ConfigError(f"precision=apex: needs a GPU or an NPU; on the CPU use {native_setting(self.opt_level)}")

    @property
    def serial_because(self) -> str | None:
        return "Apex drives one model with one optimiser"

    def training(self, module: nn.Module, spec: OptimizerSpec, device: torch.device) -> NativeTraining:
        if self.opt_level == "O0" and spec.fused:
            return NativeTraining(module, spec, device, None)  # The same maths. Apex's fused optimisers need O1 or O2.
        scale = FIRST_SCALE if self.scaling == "dynamic" else self.scaling or 1.0
        return ApexTraining(module, spec, device, self.opt_level, scale)
