"""`torch.cuda` for the device of device.cpp, with the streams and graphs of pretend_streams.py."""

import contextlib
import ctypes
import warnings

import pretend_cudnn
import pretend_streams
import torch
from pretend_streams import GENERATOR

SYNC_DEBUG_MODES = ["default", "warn", "error"]


class State(ctypes.Structure):
    """As in device.cpp."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("waits", "bytes", "sync_debug_mode", "is_capturing", "is_spoilt")),
        ("generator", ctypes.c_void_p),
    )


state = State()
"""After `install`, the library's own. `state.waits` counts how often the host has waited for the device."""


def synchronize(device=None):
    """Stricter than CUDA's, whose debug mode overlooks a wait that is asked for in so many words."""
    if state.is_capturing:
        state.is_spoilt = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing (synchronize)")
    state.waits += 1
    if state.sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation (synchronize)")
    if state.sync_debug_mode == 1:
        warnings.warn("called a synchronizing CUDA operation (synchronize)", stacklevel=2)
    pretend_streams.synchronize()


def set_sync_debug_mode(mode):
    state.sync_debug_mode = SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode


class Event(pretend_streams.Event):
    def synchronize(self):
        synchronize()


class _Recorder(pretend_streams.Recorder):
    """The device itself refuses what a graph can't hold, and the host's work is no part of a graph."""

    def check(self, operator, args):
        pass

    def frozen(self, tensor):
        return tensor.detach() if tensor.is_cuda else tensor.detach().clone()

    def is_on_device(self, tensor):
        return tensor.is_cuda

    def modes(self):
        return [self]


class Graph(pretend_streams.Graph):
    recorder_class = _Recorder

    def capture_begin(self, *args, **kwargs):
        super().capture_begin(*args, **kwargs)
        state.is_capturing, state.is_spoilt = True, False

    def capture_end(self):
        state.is_capturing, self._recorder.is_spoilt = False, state.is_spoilt
        # Undoing the capture's work reads values, which is no wait of the program's.
        waits, mode, state.sync_debug_mode = state.waits, state.sync_debug_mode, 0
        try:
            super().capture_end()
        finally:
            state.waits, state.sync_debug_mode = waits, mode


def set_rng_state(values, device="cuda"):
    """As on CUDA, cuDNN then seeds its dropout anew."""
    GENERATOR.source.set_state(values)
    pretend_cudnn.dropout.is_seeded = False


def manual_seed(seed):
    """The same seed gives other numbers than on the host."""
    set_rng_state(torch.Generator().manual_seed(seed ^ 0x5EED).get_state())


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. torch's CPU build can't make a CUDA storage from Python."""
    if storage.device.type != "cuda":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


def install(library):
    global state
    library.register_kernels()
    GENERATOR.source, GENERATOR.set_state = torch.Generator(), set_rng_state
    state = State.in_dll(library, "state")
    state.generator = GENERATOR.source._cdata
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "device_of": lambda tensor: contextlib.nullcontext(),
        "get_device_name": lambda device=None: "a stand-in for CUDA",
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (2**36 - state.bytes, 2**36),
        "memory_allocated": lambda device=None: state.bytes,
        "synchronize": synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: state.sync_debug_mode,
        "Event": Event,
        "Stream": pretend_streams.Stream,
        "stream": pretend_streams.stream,
        "current_stream": lambda device=None: pretend_streams.current_stream(),
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: bool(state.is_capturing),
        "default_generators": (GENERATOR,),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "get_rng_state": lambda device="cuda": GENERATOR.get_state(),
        "set_rng_state": set_rng_state,
    }
    for name, function in functions.items():
        setattr(torch.cuda, name, function)
    torch.Tensor.pin_memory, torch.UntypedStorage.clone = torch.Tensor.clone, _clone_storage
    # The device's state is not guarded by a lock, so backward passes stay on the calling thread.
    torch.autograd.set_multithreading_enabled(False)
    pretend_cudnn.install()
