"""The server's state as JSON, with its tensors set apart for a safetensors file."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.errors import RunError


def encode(value: Any, tensors: dict[str, Tensor], device: torch.device, path: str = "") -> Any:
    """Adds the tensors to `tensors`, named by their paths, such as `model/head.weight`."""

    def below(key: object, item: Any) -> Any:
        return encode(item, tensors, device, f"{path}/{key}" if path else str(key))

    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        on_host = value.dtype == torch.float64 or value.device.type != device.type
        return {"host_tensor" if on_host else "tensor": path}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        (name,) = encode(torch.from_numpy(np.array(value)), tensors, device, path).values()
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return {type(value).__name__: [below(place, item) for place, item in enumerate(value)]}
    if isinstance(value, dict) and all(type(key) in (str, int) or isinstance(key, np.integer) for key in value):
        return {"dict": [[key if type(key) is str else int(key), below(key, item)] for key, item in value.items()]}
    raise RunError(
        f"the server state holds a {type(value).__name__} at '{path}', which a checkpoint can't keep: "
        "use tensors, arrays, numbers, text, lists and dictionaries"
    )


def decode(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("tensor", "host_tensor"):
        # A copy is aligned as every other tensor is, and kernels may round by alignment.
        return tensors[content].to(device if kind == "tensor" else "cpu", copy=True)
    if kind in ("array", "scalar"):
        array = tensors[content].numpy().copy()
        return array if kind == "array" else array[()]
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {key: decode(item, tensors, device) for key, item in content}
    items = [decode(item, tensors, device) for item in content]
    return tuple(items) if kind == "tuple" else items
