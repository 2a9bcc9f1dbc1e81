"""Which device each process of a node uses."""

import os
from dataclasses import dataclass

import torch

from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.runtime.platforms import PLATFORMS, Platform


@dataclass(frozen=True)
class Devices:
    """The devices of one node. On the CPU there are no ids, and any number of processes may run."""

    kind: str
    ids: tuple[int, ...] = ()

    @classmethod
    def find(cls, device: str, device_list: tuple[int, ...] | None, notes: Notes) -> "Devices":
        """Ids count among the visible devices."""
        shown = f"device_list={list(device_list or ())}"
        candidates = [each for kind, each in PLATFORMS.items() if kind != "cpu" and device in (kind, "auto")]
        for platform in candidates:
            if visible := platform.count():
                if device_list is not None and max(device_list) >= visible:
                    raise ConfigError(
                        f"{shown}: the visible {platform.kind} devices are 0 to {visible - 1}{_listed(platform)}"
                    )
                return cls(platform.kind, device_list or tuple(range(visible)))
        for platform in candidates:
            variable = os.environ.get(platform.variable)
            hidden, reason = variable in ("", "-1"), platform.unused()
            if device != "auto" or not (hidden or variable is None):
                raise ConfigError(
                    f"device={device}: torch {torch.__version__} sees no {platform.kind} device{_listed(platform)}"
                    + (f"; {reason}" if reason and not hidden else "")
                    + ". To run without one, set device=cpu"
                )
            if reason and not hidden:
                notes.warn(f"running on the CPU, although {reason}")
        if device_list is not None:
            raise ConfigError(f"{shown}: device={device} gives the CPU here, which has no ids; use nprocs")
        return cls("cpu")

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.kind]

    def check_room(self, processes: int) -> None:
        if self.ids and processes > len(self.ids):
            raise ConfigError(
                f"nprocs={processes}: each process needs a device, and there are {list(self.ids)}"
                + _listed(self.platform)
            )

    def claim(self, local_rank: int) -> torch.device:
        """Make this process's device the current one."""
        return self.platform.claim(self.ids[local_rank] if self.ids else None)


def _listed(platform: Platform) -> str:
    return f" under {platform.variable}={os.environ[platform.variable]}" if platform.variable in os.environ else ""


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({PLATFORMS[device.type].name(device.index)})"


def cores() -> int:
    """The cores that this process may use, given its affinity and any container's quota."""
    import joblib

    return int(joblib.cpu_count())
