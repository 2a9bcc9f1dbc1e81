"""Which device each process of a node uses."""

from dataclasses import dataclass

import torch

from simulator.errors import ConfigError

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


@dataclass(frozen=True)
class Devices:
    """The devices of one node. On the CPU there are no ids, and any number of processes may run."""

    kind: str
    ids: tuple[int, ...] = ()

    @classmethod
    def find(cls, device: str, device_list: tuple[int, ...] | None) -> "Devices":
        kind = next((kind for kind in ("cuda", "npu") if _count(kind)), "cpu") if device == "auto" else device
        shown = f"device_list={list(device_list or ())}"
        if kind == "cpu":
            if device_list is not None:
                raise ConfigError(f"{shown}: device={device} gives the CPU here, which has no ids; use nprocs")
            return cls(kind)
        visible = _count(kind)
        if not visible:
            raise ConfigError(f"device={device}: torch {torch.__version__} sees no such device on this machine")
        if device_list is not None and max(device_list) >= visible:
            raise ConfigError(f"{shown}: the visible {kind} devices are 0 to {visible - 1}")
        return cls(kind, device_list or tuple(range(visible)))

    def check_room(self, processes: int) -> None:
        if self.ids and processes > len(self.ids):
            raise ConfigError(f"nprocs={processes}: each process needs a device, and there are {list(self.ids)}")

    def claim(self, local_rank: int) -> torch.device:
        """Make this process's device the current one."""
        if not self.ids:
            return torch.device(self.kind)
        torch.get_device_module(self.kind).set_device(self.ids[local_rank])
        return torch.device(self.kind, self.ids[local_rank])


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0


def cores() -> int:
    """The cores that this process may use, given its affinity and any container's quota."""
    import joblib

    return int(joblib.cpu_count())


def has_room(device: torch.device, size: int) -> bool:
    """Whether `size` bytes can stay on the device and leave most of it for training."""
    return device.type == "cpu" or size < torch.get_device_module(device.type).mem_get_info(device.index)[0] / 3


def maps_well(kind: str) -> bool:
    """Whether `torch.vmap` is known to work. torch-npu's documents disagree with each other on it."""
    return kind != "npu"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize(device)
