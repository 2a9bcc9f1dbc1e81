"""Labels that are masks: a class number for each pixel, or the label that is ignored."""

from dataclasses import replace

import numpy as np

from simulator.data.samples import Source
from simulator.errors import ConfigError

IGNORED = 255
MOST_CLASSES = 1000


def for_segmentation(source: Source, ignored: int, is_implied: bool) -> Source:
    """The masks become the targets. A sample's stratum is its commonest class besides 0, if it has one."""
    masks = {name: _without_channel(samples.y) for name, samples in source.splits.items() if len(samples.y)}
    if not masks:
        return replace(source, task="segmentation")
    shape = next(iter(masks.values())).shape[1:]
    samples = [leaf.shape for leaf in source.inputs.leaves] if source.inputs else [source.splits["train"].x.shape[1:]]
    covers = any(shape in (each[1:], each[:-1]) or (shape == each and len(shape) == 2) for each in samples)
    values = np.unique(np.concatenate([np.unique(each) for each in masks.values()]))
    are_whole = values.dtype.kind != "U" and bool((values == np.round(values)).all())
    if is_implied and not (are_whole and covers):
        raise ConfigError(
            f"the labels have shape {shape}, and are not plainly a class for each pixel of a sample, {samples[0]}. "
            "Say task=segmentation if they are, or else task=regression or task=custom"
        )
    if not shape or not are_whole:
        found = f"include {values[values != np.round(values)][0]}" if shape else "are one for each sample"
        raise ConfigError(f"task=segmentation: needs a whole number for each pixel, but the labels {found}")
    classes = _classes(values, ignored)
    dtype = np.uint8 if classes <= 256 and 0 <= ignored < 256 else np.int32

    def stratum(mask: np.ndarray) -> int:
        return int(np.bincount(mask[(mask != ignored) & (mask != 0)], minlength=1).argmax())

    splits = dict(source.splits)
    for name, own in masks.items():
        target = np.ascontiguousarray(own, dtype)
        splits[name] = replace(splits[name], y=np.fromiter(map(stratum, target), np.int64), target=target)
    return replace(source, splits=splits, task="segmentation", classes=None, outputs=classes)


def _without_channel(masks: np.ndarray) -> np.ndarray:
    if masks.ndim > 3 and 1 in (masks.shape[1], masks.shape[-1]):
        return masks.squeeze(1 if masks.shape[1] == 1 else -1)
    return masks


def _classes(values: np.ndarray, ignored: int) -> int:
    used = [int(value) for value in values if int(value) != ignored]
    if odd := [value for value in used if not 0 <= value < MOST_CLASSES]:
        raise ConfigError(
            f"the masks hold {odd[0]}, and classes go from 0 to {MOST_CLASSES - 1}. "
            f"If such pixels don't count, say task=segmentation task.ignore_label={odd[0]}"
        )
    if not any(used):
        raise ConfigError(
            f"the masks hold no class but 0, since task.ignore_label is {ignored}. "
            "If that marks what is to be found, save the masks as 0 and 1"
        )
    return used[-1] + 1
