"""The host's memory: how much there is, and its allocator."""

import contextlib
import ctypes
import functools
import os
import platform
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

from simulator.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, SLACK_BYTES, LARGE_BYTES = 2**30, 2**27, 2**20


def host_memory() -> int:
    """The most bytes that this process could ever get: the machine's, or less in a container, a job or under ulimit."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for file in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # Without a limit, it says "max".
            sizes.append(int(file.read_text()))
    return min(size for size in sizes if size > 0)


def _cgroup_limits() -> list[Path]:
    """The files that may limit this process's control group or one above it, in both versions of cgroups."""
    files: list[Path] = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                own = Path(group.lstrip("/"))
                files += [Path("/sys/fs/cgroup", controller, each, name) for each in (own, *own.parents)]
    return files


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuse to start on what needs `size` bytes or more. Linux would grant them, and kill the process later."""
    if size > (there := host_memory()):
        raise ConfigError(
            f"{what} needs at least {size / 1e9:,.1f} GB of memory, and there are {there / 1e9:,.1f} GB. {advice}"
        )


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks instead of returning them to the kernel.

    Every step frees and allocates the same large tensors, and faulting their pages in again can take as long as the
    arithmetic. The price is that a process stays at its peak size.
    """
    if libc := _glibc():
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            libc.mallopt(setting, KEPT_BYTES)


@contextlib.contextmanager
def bounded_heap() -> Iterator[Callable[[], None]]:
    """For a long pass that keeps a little of each chunk. Call the function that it gives after each.

    What is kept lands in the chunk's freed blocks and splits them, so the next chunk needs new ones, without end.
    Once the heap has grown by SLACK_BYTES, large blocks come from the kernel until the pass is over.
    """
    libc, is_bounded = _glibc(), False
    first = libc.sbrk(0) if libc else 0

    def check() -> None:
        nonlocal is_bounded
        if libc and not is_bounded and libc.sbrk(0) - first > SLACK_BYTES:
            is_bounded = True
            libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)

    try:
        yield check
    finally:
        if libc and is_bounded:
            libc.malloc_trim(0)  # Or each pass would add its slack to the last one's.
            keep_freed_memory()


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_ssize_t
    return libc
