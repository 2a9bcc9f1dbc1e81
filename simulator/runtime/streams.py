"""Queues of work on a device, and capturing a queue's work in a graph that one call launches again."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Destroying a graph whose capture has failed can abort the process.
_failed_graphs: list[Any] = []


class Stream:
    """The CPU's, on which work is done at once and nothing can be captured."""

    graphs = 0
    """How many it has captured."""

    def fork(self) -> None:
        """Its work from here on follows what the current stream has been given."""

    def join(self) -> None:
        """The current stream's work from here on follows what this one has been given."""

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """In this block, operators go to this stream."""
        return contextlib.nullcontext()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record the operators of `work` without running them, and give their replay. The stream must be current.

        A stream's graphs share their memory, so whatever outlives a replay must be copied into an older tensor.
        """
        raise NotImplementedError


class DeviceStream(Stream):
    """`api` is a module such as `torch.cuda`, and `new_graph` its class of graphs."""

    def __init__(self, api: Any, new_graph: Callable[[], Any], device: torch.device) -> None:
        self._api, self._new_graph, self._stream = api, new_graph, api.Stream()
        self._generator = api.default_generators[device.index]
        self._graphs: list[Any] = []
        """All are kept: destroying one frees the stream's cuBLAS workspace, which the others go on using."""

    def fork(self) -> None:
        self._stream.wait_stream(self._api.current_stream())

    def join(self) -> None:
        self._api.current_stream().wait_stream(self._stream)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return self._api.stream(self._stream)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph, draws, collects = self._new_graph(), self._generator.clone_state(), gc.isenabled()
        pool = self._graphs[0].pool() if self._graphs else None
        gc.disable()  # Collecting an old graph would spoil the capture.
        try:
            # A collective's watchdog thread may call the driver meanwhile.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        except Exception:
            _failed_graphs.append(graph)
            # The old state still expects the capture to go on, and would refuse to draw.
            self._generator.graphsafe_set_state(draws)
            raise
        finally:
            if collects:
                gc.enable()
        self._graphs.append(graph)
        self.graphs += 1
        return graph.replay


def side_by_side(work: dict[Stream, Iterator[None]]) -> None:
    """Give each stream the next piece of its work in turn, so that the device can run them at the same time."""
    running = dict(work)
    for stream in work:
        stream.fork()
    try:
        while running:
            for stream, pieces in list(running.items()):
                with stream.current():
                    for _ in pieces:
                        if len(running) > 1:
                            break
                    else:
                        del running[stream]
    finally:
        for stream in work:
            stream.join()
