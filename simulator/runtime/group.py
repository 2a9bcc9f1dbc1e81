"""The ranks of a run, and the collectives between them."""

import contextlib
import os
import pickle
import re
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from simulator.errors import RunError, one_line
from simulator.runtime import signals
from simulator.runtime.platforms import PLATFORMS, platform_of
from simulator.runtime.signals import Hung

T = TypeVar("T")

# One rank may download a data set while the others wait.
START_TIMEOUT = timedelta(hours=2)
# A device's back end aborts the process when it times out, so the host's timeout, which explains itself, comes first.
# By default this also stays above HCCL's own 1,836 s.
DEVICE_GRACE = 120
_HEAD = 2**14
POLLING_SECONDS = 0.002


class LostRank(RunError):
    """A collective failed. The cause is usually another rank's own error."""


class _WithSpare(nn.Module):
    """DDP tells the user to stop looking for unused parameters, unless it finds one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.spare = module, nn.Parameter(next(module.parameters()).new_zeros(1, dtype=torch.float32))

    def forward(self, *args: Any) -> Any:
        return self.module(*args)


@contextlib.contextmanager
def _without_preemption() -> Iterator[None]:
    """Threads that start in this block wait for their turn when they wake, where Linux lets them.

    Otherwise gloo's thread takes the core from a rank that holds its lock, and spins for a whole time slice. While the
    ranks fill all cores, that makes a small collective take eight times as long.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _wait(collective: Any, polls: bool = True) -> None:
    """A rank that sleeps at once gives its core away, and gloo's threads then queue behind a rank that computes."""
    until = time.monotonic() + POLLING_SECONDS
    while polls and not collective.is_completed() and time.monotonic() < until:
        os.sched_yield()
    collective.wait()


class Group:
    """Host objects travel over gloo, and tensors over the device's own back end. One rank needs none."""

    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self._channels: dict[tuple[object, ...], Any] = {}
        self.clock = 0.0
        """Rank 0's time at the last `together`: a clock by which all ranks decide alike."""
        self._host: Any = None
        self._device: Any = None

    @contextlib.contextmanager
    def joined(self, store: dist.Store) -> Iterator["Group"]:
        if self.size == self.local_size:
            loopback = next(name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d*", name))
            os.environ["GLOO_SOCKET_IFNAME"] = loopback
            # The user may name another for a device's back end, in case it can't work with this one.
            for platform in PLATFORMS.values():
                os.environ.setdefault(f"{platform.backend.upper()}_SOCKET_IFNAME", loopback)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=START_TIMEOUT)
        yield self
        # Not after an error: that may wait for a rank that is gone.
        dist.destroy_process_group()
        # A channel that lives until Python shuts down can abort the process.
        self.disconnect()
        self._channels.clear()

    def connect(self, device: torch.device, timeout: float) -> None:
        """Prepare the collectives of one job. Channels are kept for the next job."""
        if self.size == 1:
            return
        self.disconnect()
        self._host = self._device = self._channel("gloo", timeout)
        if (own := platform_of(device).backend) != "gloo":
            # On an old channel, a rank that has moved to another device would wait for the others to connect anew.
            self._device = self._channel(own, timeout + DEVICE_GRACE, *self.gather(device.index))
        # HCCL connects on first use and gives up after two minutes, so use it before the ranks drift apart.
        self.add(torch.zeros(1, dtype=torch.int64, device=device))

    def _channel(self, backend: str, seconds: float, *devices: int) -> Any:
        if (key := (backend, seconds, *devices)) not in self._channels:
            with self._watched(), _without_preemption() if backend == "gloo" else contextlib.nullcontext():
                self._channels[key] = dist.new_group(backend=backend, timeout=timedelta(0, seconds))
        return self._channels[key]

    def disconnect(self) -> None:
        self._host = self._device = None

    def add(self, integers: torch.Tensor) -> None:
        """Sum an int64 tensor over the ranks, in place. Unlike a float sum, that does not depend on their order."""
        if self.size > 1:
            with self._watched():
                _wait(dist.all_reduce(integers, group=self._device, async_op=True), integers.is_cpu)

    def parallel(self, module: nn.Module) -> nn.Module:
        """The module under DDP. Every rank must hold the same weights already, and see to the buffers itself."""
        if self.size == 1:
            return module
        # Looking for unused parameters also pins the buckets. Otherwise they change after a process's first step,
        # and with them the order of the sums, so that a resumed run would drift.
        with self._watched(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*broadcast_buffers")  # Its successor is missing from torch 2.9.
            return DistributedDataParallel(
                _WithSpare(module),
                process_group=self._device,
                find_unused_parameters=True,
                broadcast_buffers=False,
                init_sync=False,
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a block that mixes the user's code with DDP's collectives: tell the failures of the two apart."""
        try:
            yield
        except RuntimeError as error:
            if not re.search("gloo|[nh]ccl", str(error), re.IGNORECASE):
                raise
            with self._watched():
                raise

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value, 5)
        # `all_gather_object` takes two collectives, one for the lengths. A usual value needs only one this way.
        payload = len(payload).to_bytes(8, "little") + payload
        heads = self._gather_bytes(payload[:_HEAD], _HEAD)
        rest = max(int.from_bytes(head[:8], "little") for head in heads) + 8 - _HEAD
        tails = self._gather_bytes(payload[_HEAD:], rest) if rest > 0 else [b""] * self.size
        return [value if k == self.rank else pickle.loads(heads[k][8:] + tails[k]) for k in range(self.size)]

    def _gather_bytes(self, mine: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(mine.ljust(size)), dtype=torch.uint8)
        parts = torch.empty(self.size, size, dtype=torch.uint8)
        with self._watched():
            _wait(dist.all_gather(list(parts), own, self._host, async_op=True))
        return [part.tobytes() for part in parts.numpy()]

    def swap(self, values: list[T]) -> list[T]:
        """Send the i-th value to rank i, and return what each rank has sent here."""
        if self.size == 1:
            return values
        payloads = [pickle.dumps(None if rank == self.rank else value) for rank, value in enumerate(values)]
        sizes, incoming = (
            torch.tensor([len(payload) for payload in payloads]),
            torch.empty(self.size, dtype=torch.int64),
        )
        with self._watched():
            dist.all_to_all_single(incoming, sizes, group=self._host)
            sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
            received = torch.empty(int(incoming.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, incoming.tolist(), sizes.tolist(), group=self._host)
        parts = received.split(incoming.tolist())
        return [
            values[rank] if rank == self.rank else pickle.loads(part.numpy().data) for rank, part in enumerate(parts)
        ]

    def together(self, work: Callable[[], T], interruptible: bool = True) -> list[T]:
        """Every rank's result of `work`. If one meets a RunError or a signal, all of them raise the same error."""
        mine: T | RunError
        try:
            if interruptible:
                signals.check()
            mine = work()
        except Hung:
            raise
        except RunError as error:
            mine = error
        results, clocks = zip(*self.gather((mine, time.monotonic())), strict=True)
        self.clock = clocks[0]
        for result in results:
            if isinstance(result, RunError):
                raise result.by_all()
        return list(results)

    def alike(self, work: Callable[[], T]) -> T:
        """Like `together`, for work that gives every rank the same result, which then needs no journey."""
        results: list[T] = []
        self.together(lambda: results.append(work()))
        return results[0]

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
            signals.beat()
        except RuntimeError as error:
            if re.search("timed out|timeout", str(error), re.IGNORECASE):
                raise LostRank(
                    f"rank {self.rank} timed out waiting for the others: one of them hangs, "
                    "or a round needs a larger `timeout`"
                ) from error
            raise LostRank(f"rank {self.rank} lost contact with another rank ({one_line(error)})") from error
