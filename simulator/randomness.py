"""All randomness, keyed by (seed, purpose, round, client) and never by rank, so that no generator has state to keep."""

import random
import zlib
from typing import Any

import numpy as np
import torch

# SplitMix64's constants.
_GOLDEN, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def hashed(state: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """A random uint64 for each element of `state`, itself random, and the keys. A generator a client is too slow."""
    for key in keys:
        state = state + np.atleast_1d(key).astype(np.uint64) * _GOLDEN
        state += _GOLDEN
        for shift, factor in _ROUNDS:
            state ^= state >> shift
            state *= factor
        state ^= state >> _LAST_SHIFT
    return state


def uniform(state: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Like `hashed`, but numbers from 0 up to 1."""
    return (hashed(state, *keys) >> np.uint64(11)) * 2.0**-53


def key(seed: int, purpose: str, *keys: int) -> int:
    """One 64-bit key, to seed with or to hash further."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *keys]).generate_state(1, np.uint64)[0])


def seed_globals(value: int, device: torch.device) -> None:
    """Seed the global generators, which a user's module may draw from."""
    random.seed(value)
    np.random.seed(value % 2**32)
    seed_torch(value, device)


def seed_torch(value: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(value)


def global_states(with_torch: bool) -> tuple[Any, ...]:
    """Of the host's global generators. Two are equal if nothing has drawn between them."""
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes() if with_torch else b""
    return random.getstate(), (numpy_state[1].tobytes(), *numpy_state[2:]), torch_state


def restore_globals(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    keys, place, has_spare, spare = states[1]
    np.random.set_state(("MT19937", np.frombuffer(keys, np.uint32), place, has_spare, spare))
    if states[2]:
        torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))


def torch_state(device: torch.device) -> bytes:
    """Of the generator that torch draws from on a device."""
    api = torch if device.type == "cpu" else torch.get_device_module(device.type)
    return bytes((api.get_rng_state() if api is torch else api.get_rng_state(device)).numpy())


def all_states(device: torch.device) -> tuple[Any, ...]:
    """`global_states`, and that of the device's own generator."""
    return global_states(with_torch=True), b"" if device.type == "cpu" else torch_state(device)


def restore_all(states: Any, device: torch.device) -> None:
    restore_globals(states[0])
    if states[1]:
        own = torch.frombuffer(bytearray(states[1]), dtype=torch.uint8)
        torch.get_device_module(device.type).set_rng_state(own, device)
