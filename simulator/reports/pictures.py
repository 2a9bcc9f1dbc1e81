"""Recovered pictures beside their originals, as one PNG file."""

import io

import numpy as np

ACROSS, SMALLEST_SIDE, GAP = 8, 64, 4


def beside_originals(originals: np.ndarray, recovered: np.ndarray) -> bytes:
    """Each is [N, height, width, channels], from 0 to 1. An original stands above what was recovered of it."""
    from PIL import Image

    pairs = np.concatenate([originals, recovered], 1)
    pairs = pairs if pairs.shape[3] == 3 else pairs.mean(3, keepdims=True).repeat(3, 3)
    zoom, across = max(SMALLEST_SIDE // pairs.shape[2], 1), min(ACROSS, len(pairs))
    margins = (0, -len(pairs) % across), (2 * GAP, 2 * GAP), (GAP, GAP), (0, 0)
    pairs = np.pad(pairs.repeat(zoom, 1).repeat(zoom, 2), margins, constant_values=1)
    sheet = np.concatenate([np.concatenate(row, 1) for row in pairs.reshape(-1, across, *pairs.shape[1:])])
    Image.fromarray((255 * sheet.clip(0, 1)).round().astype(np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()
