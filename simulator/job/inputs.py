"""That a model gets all of a sample's inputs, and that padding never changes its output.

The model is tried on the shortest samples, with and without their padding. If that matters, it gets them unpadded.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.config.config import Config
from simulator.data.federated import FederatedData, PadsTo
from simulator.data.inputs import INPUT_IDS, Inputs
from simulator.data.tensors import Padded, Tensors, count_of, map_tensors, picked
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError, one_line
from simulator.models.architecture import Architecture, takes_integers
from simulator.models.arguments import Signature, is_mask, marks_padding, untaken
from simulator.models.narrowing import corner
from simulator.models.outputs import first_of
from simulator.models.parts import batch_norms
from simulator.models.unpacking import ByPath, Unpacker, unpack_with, unpacker_of
from simulator.notes import Notes

FIRST_SAMPLES, SHORTEST, CHUNK_VALUES = 4, 8, 2**22
REMEDY = "Let forward take a `mask`, which is true for data, and keep the padding out with it"


class _Pass(NamedTuple):
    output: Tensor | None
    error: str
    norms: list[torch.Size]
    """Of what the BatchNorm layers have got."""


def fitted_to_inputs(
    config: Config, module: nn.Module, data: FederatedData, notes: Notes
) -> tuple[Config, FederatedData]:
    """The config that builds `module` as it is afterwards, and the data as that is to be padded.

    Refuses a model that can't get its inputs rightly.
    """
    if data.inputs and data.inputs.collate:
        return config, replace(data, pads_to="longest")
    if data.is_joined and data.inputs and not config.model.is_old:
        _check_ids(config.model, data, data.inputs, module)
    # In an ensemble, each member has its own.
    found = {layer: unpacker for layer in module.modules() if (unpacker := unpacker_of(layer))}
    if not found or data.pads_to != "largest":
        return config, data
    data = replace(data, pads_to=_how_to_pad(config.model, *next(iter(found.items())), data, notes))
    if data.pads_to != "longest":
        return config, data
    for layer, unpacker in found.items():
        unpack_with(layer, unpacker, by_size=True)
    return replace(config, model=replace(config.model, by_size=True)), data


def _check_ids(model: Architecture, data: FederatedData, inputs: Inputs, module: nn.Module) -> None:
    are_ids = data.padding is not None or any(leaf.path[-1:] == (INPUT_IDS,) for leaf in inputs.leaves)
    if are_ids and model.is_built_in and not takes_integers(module):
        raise ConfigError(
            f"model={model.name} takes token ids for magnitudes. Use a model of your own with an nn.Embedding; "
            "or have the words counted, with data.text or, for data=leaf, without data.length"
        )


def _how_to_pad(model: Architecture, layer: nn.Module, unpacker: Unpacker, data: FederatedData, notes: Notes) -> PadsTo:
    """`longest` is for a model that must get its samples unpadded."""
    with _without_zeros(layer), torch.no_grad():
        trial = _Trial(layer, unpacker, not model.is_built_in, data.has_ragged_targets)
        try:
            _check_ids(model, data, unpacker.inputs, layer)
            trial.check_inputs(data)
            matters, pads_to = trial.judge_padding(_shortest(data, unpacker), notes)
        except ConfigError as error:
            if not model.is_old:
                raise
            notes.trained_wrongly(str(error).removeprefix("model: ").partition(". ")[0])
            return "largest"
    if model.is_old and matters:
        notes.trained_wrongly("padding changed the model's outputs")
    if pads_to != "longest":
        return pads_to
    if model.is_old:
        return "largest"
    if unpacker.inputs.are_pairs:
        raise ConfigError(f"model: padding would change its output. {REMEDY}")
    notes.info(
        "padding would change the model's output, so it gets a batch's samples of each size in turn, unpadded. "
        "A forward that takes a `mask`, and keeps the padding out with it, is faster"
    )
    return pads_to


def _chunks(data: FederatedData) -> Iterator[Tensors]:
    rows = {"train": data.rows} | {name: np.arange(len(split.y)) for name, split in data.held_out.items()}
    size = CHUNK_VALUES // math.prod(data.sample_shape) + 1
    for split, own in rows.items():
        for x, _ in Loader(data, torch.device("cpu"), split).chunks(own, size):
            yield x


def _shortest(data: FederatedData, unpacker: Unpacker) -> list[Tensors]:
    """A few padded samples, among them the shortest on each axis. Each is a batch of itself twice."""
    if not unpacker.arguments.masks and not unpacker.inputs.is_ragged:
        return []
    kept: list[Tensors] = []
    for x in _chunks(data):
        x = map_tensors(lambda *parts: torch.cat(parts), *kept, x)
        masks = [real.flatten(1) for real in unpacker.unpacked(x)[1].values()]
        ragged = [own.values for own in unpacker.leaves(x).values() if isinstance(own, Padded)]
        whole = torch.tensor([size for each in (*ragged, *masks) for size in each.shape[1:]])
        sizes = torch.cat([unpacker.sizes(x), *(real.sum(1, keepdim=True) for real in masks)], 1)
        sizes = sizes.view(count_of(x), -1, len(whole)).amax(1)
        is_padded = (sizes < whole).any(1)
        shortest = sizes[:, (sizes < whole).any(0)].argsort(dim=0, stable=True)[:SHORTEST].flatten()
        rows = torch.cat([is_padded.nonzero()[:FIRST_SAMPLES, 0], shortest]).unique()
        kept = [picked(x, rows[is_padded[rows]])]
    return [picked(kept[0], [row, row]) for row in range(count_of(kept[0]))]


@contextlib.contextmanager
def _without_zeros(module: nn.Module) -> Iterator[None]:
    """Weights that start at 0, as biases and adapters do, would hide what they will later pass on."""
    zeros = [p.data for p in module.parameters() if p.requires_grad and not p.any()]
    generators = randomness.global_states(with_torch=True)
    try:
        torch.manual_seed(0)
        for weight in zeros:
            weight.normal_(0, 0.1)
        yield
    finally:
        randomness.restore_globals(generators)
        for weight in zeros:
            weight.zero_()


class _Trial:
    def __init__(self, module: nn.Module, unpacker: Unpacker, is_users: bool, is_by_step: bool) -> None:
        """`is_by_step` says that the output may be as long as the sample."""
        self._is_by_step = is_by_step
        self._norms = [layer for layer in batch_norms(module.train()) if layer.training]
        self._module, self._unpacker, self._is_users = module.eval(), unpacker, is_users
        roundings = [torch.finfo(p.dtype).eps for p in module.parameters() if p.is_floating_point()]
        self._tolerance = max(1e-4, 8 * max(roundings, default=0))

    def check_inputs(self, data: FederatedData) -> None:
        """Refuse inputs that `forward` doesn't take, or takes as `**kwargs` and never uses. Zeros say nothing."""
        unpacker, names = self._unpacker, Signature.of(self._module).names
        arguments, unused = unpacker.arguments, list(unpacker.arguments.left_out)
        for key in (key for key, name in arguments.keywords.items() if name and name not in names):
            others = {other: name for other, name in arguments.keywords.items() if other != key}
            given = unpacker.unpacked(picked(next(_chunks(data)), slice(4 * FIRST_SAMPLES)))
            without = self._pass(*given, replace(unpacker, arguments=replace(arguments, keywords=others))).output
            if (
                without is not None
                and (output := self._pass(*given).output) is not None
                and torch.equal(without, output)
            ):
                unused += [] if is_mask((key,)) else [key]
        for x in _chunks(data) if unused else ():
            tensors = unpacker.unpacked(x)[0]
            if found := [key for key in unused if any(t.any() for path, t in tensors.items() if path[0] == key)]:
                raise untaken(found)

    def judge_padding(self, samples: list[Tensors], notes: Notes) -> tuple[bool, PadsTo]:
        """Whether padding changes the output; and how to pad, given that it may once the model has trained."""
        if not samples:
            return False, "largest"
        unpacker = self._unpacker
        shows_through = self._check_masks(samples)
        padded = [self._pass(*unpacker.unpacked(x)) for x in samples]
        alone = [self._pass(*unpacker.unpacked(x, is_cut=True)) for x in samples]
        if self._is_by_step:
            padded = [_cropped(*both) for both in zip(padded, alone, strict=True)]
        pairs = [(a, b) for a, b in zip(padded, alone, strict=True) if _shape(a) == _shape(b) is not None]
        error = next((each.error for each in alone if each.error), "its output has another shape")
        # A built-in model that is made for one size may happen to take the next one too.
        if not pairs or (len(pairs) < len(samples) and not self._is_users):
            if shows_through:
                raise ConfigError(
                    f"model: padding changes its output in spite of {', '.join(unpacker.arguments.masks)}, and it "
                    f"fails without ({error}). An argument NAME_mask gets the mask of the input NAME"
                )
            if not unpacker.arguments.masks:
                notes.info("the model takes samples of one size only, so the shorter ones are filled up to it")
            return False, "largest"
        matters = not all(self._is_same(a.output, b.output) for a, b in pairs)
        if self._norms and (matters or any(a.norms != b.norms for a, b in pairs)):
            raise ConfigError(
                f"model: padding would change its output, and with BatchNorm the samples can't go apart. {REMEDY}, "
                "also of the BatchNorm; or use GroupNorm or LayerNorm, as model.norm=group does for a built-in model"
            )
        if matters and len(pairs) < len(samples):
            raise ConfigError(
                f"model: padding would change its output, and it fails on the shortest samples without ({error}). "
                f"{REMEDY}; or let it pad those itself"
            )
        if matters and not all(b.output is not None and b.output.isfinite().all() for _, b in pairs):
            raise ConfigError(f"model: its output for the shortest samples is not finite{self._senses()}")
        # Only a mask or an id tells padding from data. Without them, a maximum may pass over it today and not later.
        leaves = unpacker.inputs.leaves
        can_tell = unpacker.arguments.masks or any(
            leaf.kind in ("integer", "bool") or is_mask(leaf.path) for leaf in leaves
        )
        if len(pairs) < len(samples):
            return False, "largest"
        return matters, "longest" if matters or not (can_tell or self._norms) else "bucket"

    def _check_masks(self, samples: list[Tensors]) -> bool:
        """Refuse a model that reads its masks in the other sense. Returns whether what is masked shows through."""

        def shows_through(is_flipped: bool) -> bool:
            for x in samples:
                tensors, reals = self._unpacker.unpacked(x)
                masks = {keyword: real ^ is_flipped for keyword, real in reals.items()}
                usual, other = self._pass(tensors, masks), self._pass(self._disturbed(tensors, reals), masks)
                if self._is_by_step:
                    alone = self._pass(*self._unpacker.unpacked(x, is_cut=True))
                    usual, other = _cropped(usual, alone), _cropped(other, alone)
                if not self._is_same(usual.output, other.output):
                    return True
            return False

        if not self._unpacker.arguments.masks or not shows_through(False):
            return False
        if not shows_through(True):
            raise ConfigError(f"model: keeps out the data, and lets the padding through{self._senses()}")
        return True

    def _senses(self) -> str:
        advice = {
            False: "true for data. If it should be true for padding, as in torch's layers, call it `padding_mask`",
            True: "true for padding. If it should be true for data, call it `mask`",
        }
        return "".join(f". Its `{name}` is {advice[marks_padding(name)]}" for name in self._unpacker.arguments.masks)

    def _disturbed(self, tensors: ByPath, reals: dict[str, Tensor]) -> ByPath:
        """With other values where the masks say that there is padding."""
        changed = dict(tensors)
        for keyword, path in self._unpacker.arguments.masks.items():
            real = reals[keyword]
            for leaf in (leaf for leaf in self._unpacker.inputs.leaves if not is_mask(leaf.path)):
                axes = range(real.dim() - 1) if is_mask(path) else leaf.ragged
                shape = [size if axis in axes else 1 for axis, size in enumerate(leaf.shape)]
                if leaf.path == path or (is_mask(path) and leaf.shape[: real.dim() - 1] == real.shape[1:]):
                    own = tensors[leaf.path]
                    other = torch.randn_like(own) if own.is_floating_point() else own[:, :1]
                    changed[leaf.path] = torch.where(real.view(len(real), *shape), own, other)
        return changed

    def _pass(self, tensors: ByPath, reals: dict[str, Tensor], unpacker: Unpacker | None = None) -> _Pass:
        args, kwargs = (unpacker or self._unpacker).call({path: t.clone() for path, t in tensors.items()}, reals)
        shapes: list[torch.Size] = []
        with contextlib.ExitStack() as hooks:
            for layer in self._norms:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)))
            torch.manual_seed(0)
            try:
                output = first_of(self._module.forward(*args, **kwargs))
            except Exception as error:
                return _Pass(None, one_line(error), shapes)
        return _Pass(output.float() if isinstance(output, Tensor) else None, "", shapes)

    def _is_same(self, one: Tensor | None, other: Tensor | None) -> bool:
        if one is None or other is None or one.shape != other.shape:
            return False
        return bool((one - other).abs().max() <= self._tolerance * one.abs().max())


def _cropped(padded: _Pass, alone: _Pass) -> _Pass:
    """Without the outputs for the padding."""
    if padded.output is None or alone.output is None or padded.output.dim() != alone.output.dim():
        return padded
    return padded._replace(output=corner(padded.output, alone.output.shape))


def _shape(found: _Pass) -> torch.Size | None:
    return None if found.output is None else found.output.shape
