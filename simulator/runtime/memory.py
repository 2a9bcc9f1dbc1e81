"""The host's allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks instead of returning them to the kernel.

    Every step frees and allocates the same large tensors, and faulting their pages in again can take as long as the
    arithmetic. The price is that a process stays at its peak size.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 2**30)
