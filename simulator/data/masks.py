"""Labels that are masks: a class number or a grey level for each pixel, or the label that is ignored."""

from dataclasses import replace

import numpy as np

from simulator.data.samples import Source
from simulator.errors import ConfigError
from simulator.notes import Notes, some

IGNORED = 255
"""As in Pascal VOC and Cityscapes, whose classes are numbered far below it."""
OUTSIDE = -100
"""torch's own `ignore_index`. Where no label is ignored, what a crop uncovers gets this."""
MOST_CLASSES = 1000
# Values are grey levels if they reach the first of these, and lie so far apart on average.
BRIGHT, APART = 64, 8


def for_segmentation(source: Source, ignored: int | str, is_implied: bool, notes: Notes) -> Source:
    """The masks become the targets. `ignored` is a label, `auto` or `none`, and the result has it as `unlabelled`.

    A sample's stratum is its commonest class besides 0, if it has one.
    """
    masks = {name: _without_channel(samples.y) for name, samples in source.splits.items() if len(samples.y)}
    if not masks:
        return replace(source, task="segmentation")
    values = _whole_values(source, masks, is_implied)
    label = (
        _ignored(values, masks["train"], notes) if ignored == "auto" else None if ignored == "none" else int(ignored)
    )
    # A trained model's grey levels keep their classes, whichever of them these masks have.
    known, is_old = source.purpose.encoding.get("grey levels", []), not source.purpose.mends_data
    used = _used(values, label)
    used = known if set(used) <= set(known) else used
    if is_old and label == IGNORED and _are_shades(values):
        notes.trained_wrongly(f"it ignored the grey level {IGNORED}, which task.ignore_label=none makes a class")
    if label in values:
        share = (masks["train"] == label).mean()
        notes.info(f"{share:.1%} of the masks' pixels are {label}, and count in no loss and no score")
    is_renumbered = _are_levels(used) and not is_old
    classes = len(used) if is_renumbered else used[-1] + 1
    dtype = np.int16 if label is None else np.uint8 if used[-1] < 256 and 0 <= label < 256 else np.int32

    def numbered(own: np.ndarray) -> np.ndarray:
        target = np.array(own, dtype, order="C") if is_renumbered else np.ascontiguousarray(own, dtype)
        for number, level in enumerate(used if is_renumbered else ()):
            target[own == level] = number
        return target

    def stratum(mask: np.ndarray) -> int:
        return int(np.bincount(mask[(mask != label) & (mask != 0)], minlength=1).argmax())

    if is_renumbered:
        if label is not None and 0 <= label < classes:
            raise ConfigError(f"the masks hold grey levels, and {label} is ignored. Number their classes from 0")
        notes.info(f"the masks' grey levels {some(list(map(str, used)))} are the classes 0 to {classes - 1}")
        source = replace(source, encoding=source.encoding | {"grey levels": used})
    splits = dict(source.splits)
    for name, target in zip(masks, map(numbered, masks.values()), strict=True):
        splits[name] = replace(splits[name], y=np.fromiter(map(stratum, target), np.int64), target=target)
    return replace(source, splits=splits, task="segmentation", classes=None, outputs=classes, unlabelled=label)


def _without_channel(masks: np.ndarray) -> np.ndarray:
    if masks.ndim > 3 and 1 in (masks.shape[1], masks.shape[-1]):
        return masks.squeeze(1 if masks.shape[1] == 1 else -1)
    return masks


def _whole_values(source: Source, masks: dict[str, np.ndarray], is_implied: bool) -> list[int]:
    """All that the masks hold, in ascending order."""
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
    return [int(value) for value in values]


def _ignored(values: list[int], masks: np.ndarray, notes: Notes) -> int | None:
    """The label whose pixels don't count, as far as the values tell."""
    if OUTSIDE in values:
        return OUTSIDE
    if IGNORED not in values:
        return IGNORED
    if _are_shades(values):
        return None
    others, share = [value for value in values if value != IGNORED], float((masks == IGNORED).mean())
    if len(others) < 2 or _are_levels(others) or others[-1] > 200 or share > 0.5:
        notes.ask(
            f"the masks hold {some(list(map(str, values)))}, and {share:.0%} of the pixels are {IGNORED}. "
            f"If those don't count, say data.unlabelled={IGNORED}; if they are a class, data.unlabelled=none"
        )
        return None
    return IGNORED


def _are_levels(values: list[int]) -> bool:
    return values[-1] >= max(BRIGHT, APART * len(values))


def _are_shades(values: list[int]) -> bool:
    """Whether they go from black to white in even steps."""
    is_even = np.abs(np.linspace(0, 255, len(values)) - values).max() <= 2
    return bool(len(values) > 1 and _are_levels(values) and values[-1] == 255 and is_even)


def _used(values: list[int], ignored: int | None) -> list[int]:
    used = [value for value in values if value != ignored]
    if odd := [value for value in used if not 0 <= value < MOST_CLASSES]:
        raise ConfigError(
            f"the masks hold {odd[0]}, and classes go from 0 to {MOST_CLASSES - 1}. "
            f"If such pixels don't count, say task=segmentation task.ignore_label={odd[0]}"
        )
    if not any(used):
        advice = f", since {ignored} is ignored. If that marks what is to be found, say task.ignore_label=none"
        raise ConfigError("the masks hold no class but 0" + advice * (ignored in values))
    return used
