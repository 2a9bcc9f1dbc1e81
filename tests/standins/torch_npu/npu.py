"""`torch.npu`."""

import os
import re
import types

import pretend_streams
import torch
from pretend_streams import Event, NPUGraph, Stream, current_stream, default_generators, stream  # noqa: F401

CHIP, INSTALLED = os.environ.get("PRETEND_CHIP", "910B"), 4
state = types.SimpleNamespace(current=None, overflowed=False, compiles=CHIP == "910A", deterministic=None)
conv = types.SimpleNamespace(allow_hf32=True)


def _visible():
    listed = re.match(r"[\d,]*", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3"))[0]
    ids = [int(each) for each in listed.split(",") if each and int(each) < INSTALLED]
    return ids if ids == sorted(ids) else []


def device_count():
    return len(_visible())


def is_available():
    return device_count() > 0


def set_device(index):
    assert 0 <= index < device_count(), f"npu:{index} is not visible"
    state.current = index


def set_compile_mode(jit_compile=False):
    state.compiles = jit_compile


def current_device():
    assert state.current is not None, "the device was opened before set_device"
    return state.current


def get_device_name(index):
    current_device()
    return f"Pretend{CHIP} #{_visible()[index]}"


def is_bf16_supported():
    current_device()
    return CHIP != "910A"


utils = types.SimpleNamespace(is_support_inf_nan=is_bf16_supported)


def get_npu_overflow_flag():
    assert CHIP == "910A", "Unsupported api when soc_version >= Ascend910B1"
    return state.overflowed


def clear_npu_overflow_flag():
    state.overflowed = False


def mem_get_info(index):
    return 2**35, 2**35


def synchronize(device=None):
    assert device is None or device.index == current_device()
    pretend_streams.synchronize()


def manual_seed(seed):
    """Random operators draw from the CPU's generator."""


manual_seed_all = manual_seed


def get_amp_supported_dtype():
    return [torch.float16] + [torch.bfloat16] * (CHIP != "910A")


def is_initialized():
    return state.current is not None


def _is_in_bad_fork():
    return False


def get_rng_state(device):
    return torch.get_rng_state()


def set_rng_state(state, device):
    torch.set_rng_state(state)
