"""Which argument of the user's `forward` gets each tensor of a sample, and each mask."""

import inspect
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from simulator.data.columns import TreePath
from simulator.data.inputs import ATTENTION_MASK, INPUT_IDS, Inputs, Leaf
from simulator.errors import ConfigError


@dataclass(frozen=True)
class Signature:
    """Of a module's `forward`."""

    names: list[str]
    required: int
    """Masks aside."""
    takes_any_keyword: bool
    required_masks: list[str]

    @classmethod
    def of(cls, module: nn.Module) -> "Signature":
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # Compiled code may have none.
            parameters = []
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        required = [each.name for each in named if each.default is each.empty]
        masks = [name for name in required if name.endswith("mask")]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return cls([each.name for each in named], len(required) - len(masks), takes_any, masks)

    @property
    def own(self) -> list[str]:
        return [name for name in self.names if not name.endswith("mask")]


def marks_padding(name: object) -> bool:
    """Whether a mask of this name is true for padding, as torch's `src_key_padding_mask` is, rather than for data."""
    return "pad" in str(name)


def is_mask(path: TreePath) -> bool:
    """Whether a sample's tensor tells its data from its padding."""
    return bool(path) and (path[-1] in ("mask", ATTENTION_MASK) or str(path[-1]).endswith("padding_mask"))


@dataclass(frozen=True)
class Arguments:
    way: Literal["tree", "whole"]
    """How the tensors are given: each by its place or its key, or all in one argument."""
    masks: dict[str, TreePath] = field(default_factory=dict)
    """By keyword: the ragged tensor whose mask it gets, or the sample's own mask of another name."""
    keywords: dict[str, str | None] = field(default_factory=dict)
    """For each key of a dictionary that is given. None stands for the first argument."""
    left_out: list[str] = field(default_factory=list)
    """Keys that `forward` doesn't take."""


def check_for_built_in(inputs: Inputs) -> None:
    if inputs.main and (others := [str(key) for key in _keys(inputs) if key != inputs.main]):
        raise ConfigError(
            f"model: a built-in one takes the samples' {inputs.main}, and they also have {', '.join(others)}. Say "
            f"'data.ignore=[{','.join(others)}]', or give samples as ((first, second), y) to have them side by side"
        )


def for_users(signature: Signature, inputs: Inputs, is_old: bool) -> Arguments:
    """A run that `is_old` began when fewer names of masks were known, and keys went only by their own."""
    keys = _keys(inputs)
    by_name = [key for key in keys if isinstance(key, str)]
    renamed = {} if is_old else _renamed_masks(signature, by_name)
    keywords: dict[str, str | None] = {key: key for key in by_name if key in signature.names}
    others = [key for key in by_name if not is_mask((key,))]
    has_mask = renamed or any(is_mask((key,)) for key in keywords)
    main = inputs.main or (others[0] if len(others) == 1 and has_mask and not is_old else None)
    if main and main not in keywords and (signature.own or main != INPUT_IDS):
        keywords[main] = next((name for name in signature.own if name not in keywords), None)
    unknown = [key for key in by_name if key not in keywords and (key,) not in renamed.values()]
    if signature.takes_any_keyword:
        keywords, unknown = keywords | {key: key for key in unknown}, []
    way: Literal["tree", "whole"] = "tree"
    if not keys or (unknown == keys and signature.required <= 1):
        way, unknown = "whole", []
    elif not by_name and len(signature.own) == 1 and len(signature.names) < len(keys):
        way = "whole"
    elif unknown == keys:
        own = ", ".join(signature.own)
        raise ConfigError(f"model: its forward takes {own}, but a sample has the keys {', '.join(unknown)}")
    taken = [*keywords.values()] if keywords else signature.names[: len(keys) if way == "tree" else 1]
    masks = dict(renamed)
    for leaf in (leaf for leaf in inputs.leaves if leaf.ragged and not is_mask(leaf.path)):
        choices = _mask_keywords(signature, _argument_of(leaf, signature, keywords), is_old)
        free = [keyword for keyword in choices if keyword not in (*taken, *masks)]
        # The samples' own mask is that of their first ragged tensor.
        if free and not set(leaf.path[:1]) & set(unknown) and not (renamed and leaf.path == (others[0],)):
            masks[free[0]] = leaf.path
    return Arguments(way, masks, keywords, unknown)


def _keys(inputs: Inputs) -> list[int | str]:
    return list(dict.fromkeys(key for leaf in inputs.leaves for key in leaf.path[:1]))


def _argument_of(leaf: Leaf, signature: Signature, keywords: dict[str, str | None]) -> str:
    last = leaf.path[-1] if leaf.path else 0
    return (keywords.get(last) or last) if isinstance(last, str) else "".join(signature.names[last : last + 1])


def _mask_keywords(signature: Signature, name: str, is_old: bool) -> list[str]:
    """Those that may stand for the mask of the argument `name`, the likeliest first."""
    takes = [*signature.names, *[ATTENTION_MASK] * (signature.takes_any_keyword and name == INPUT_IDS)]
    usual = [keyword for keyword in (f"{name}_mask", "mask", ATTENTION_MASK) if keyword in takes]
    if is_old:
        return usual
    # Beside these, torch's `src_mask` and `mask` say which steps attend to which.
    of_padding = [keyword for keyword in takes if keyword.endswith("mask") and marks_padding(keyword)]
    others = tuple(f"{other}_" for other in signature.own if other != name)
    choices = [*sorted(of_padding, key=lambda keyword: not keyword.startswith(name)), *usual, *signature.required_masks]
    return [keyword for keyword in choices if not keyword.startswith(others)]


def _renamed_masks(signature: Signature, keys: list[str]) -> dict[str, TreePath]:
    """The samples' own mask, by the keyword under which `forward` takes it, if that is not its key."""
    given = [key for key in keys if is_mask((key,))]
    if len(given) != 1 or given[0] in signature.names or len(keys) == 1:
        return {}
    any_masks = [name for name in signature.names if name.endswith("mask")]
    choices = [*_mask_keywords(signature, next(iter(signature.own), ""), False), *any_masks]
    return dict.fromkeys([name for name in choices if name in any_masks and name not in keys][:1], (given[0],))


def untaken(keys: list[str]) -> ConfigError:
    names = ", ".join(keys)
    return ConfigError(
        f"model: its forward doesn't take the samples' {names}. Give it an argument for each, or take them out of the "
        f"samples: for a Dataset or data=huggingface, with 'data.ignore=[{','.join(keys)}]'"
    )
