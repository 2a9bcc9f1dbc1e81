"""A back end named hccl. It is gloo underneath, and allows only what HCCL does on every Ascend 910."""

import contextlib

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from torch_npu import device, npu

REDUCIBLE = (torch.int8, torch.int32, torch.int64, torch.float16, torch.float32)
_ours = {}
"""Each back end, and the device on which it connected."""


def _create(store, rank, size, timeout):
    store.set(f"device{rank}", npu.get_device_name(npu.current_device()))
    names = [store.get(f"device{other}") for other in range(size)]
    assert len(set(names)) == size, f"ranks share a device: {names}"
    backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    _ours[backend] = npu.current_device()
    return backend


def _checked(func, *args, **kwargs):
    """Only npu tensors come here. For host tensors the group has no back end."""
    if func.namespace == "c10d":
        assert func.overloadpacket is torch.ops.c10d.allreduce_, f"{func} is not used on hccl"
        assert all(tensor.dtype in REDUCIBLE for tensor in args[0]), "hccl can't reduce this dtype"
        assert dist.ProcessGroup.unbox(args[1])._device_types == [torch.device("npu")], "an npu tensor went to gloo"
        assert args[2].op() == int(dist.ReduceOp.SUM)
        backend = dist.ProcessGroup.unbox(args[1])._get_backend(torch.device("npu"))
        assert _ours[backend] == npu.current_device(), "this would hang, until all ranks connect anew from a new device"
        work = backend.allreduce([tensor.host for tensor in args[0]])
        return args[0], work.boxed()
    return _run(func, *args, **kwargs)


class _Pinning(TorchDispatchMode):
    """DDP asks for pinned host memory, which a device that is written in Python can't give."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.is_pinned.default:
            return True
        return func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


def _backward(*args, _plain=torch.autograd.backward, **kwargs):
    with _Pinning() if _ours else contextlib.nullcontext():
        _plain(*args, **kwargs)


torch.autograd.backward = _backward
_run, device.run = device.run, _checked
dist.Backend.register_backend("hccl", _create, devices=["npu"])
