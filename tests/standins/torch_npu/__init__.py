"""A strict stand-in for torch-npu: devices that are really named `npu`, and compute on the CPU.

It tests our handling of devices, not Ascend's kernels. It can't be unloaded, so only subprocesses import it.
PRETEND_CHIP is 910B (the default), 910A, or none for an installation without CANN.
"""

import os

if os.environ.get("PRETEND_CHIP") == "none":
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")

from torch_npu import device, hccl, npu, optim, profiler  # noqa: F401
