"""All randomness, keyed by (seed, purpose, round, client) and never by rank, so that no generator has state to keep."""

import random
import zlib

import numpy as np
import torch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def hashed(*keys: int | np.ndarray) -> np.ndarray:
    """Random uint64 values, one for each combination of the broadcast keys: a generator per client is too slow."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        # SplitMix64's output function.
        state = state + (np.atleast_1d(key).astype(np.uint64) + np.uint64(1)) * _GOLDEN
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def key(seed: int, purpose: str, *keys: int) -> int:
    """One 64-bit key, to seed with or to hash further."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *keys]).generate_state(1, np.uint64)[0])


def seed_globals(value: int, device: torch.device) -> None:
    """Seed the global generators, which a user's module may draw from."""
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(value)
