"""Making a run's module: seeded, fitted to the data, and loaded from a file where one is given."""

import itertools
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.errors import ConfigError, one_line
from simulator.models.architecture import Architecture


def build(architecture: Architecture, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    randomness.seed_globals(randomness.key(seed, "model"), torch.device("cpu"))
    return architecture.build(shape, classes).cpu()


def takes_integers(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def try_out(module: nn.Module, x: Tensor) -> object:
    """The module's output for a batch. This also gives lazy layers their shapes."""
    module.eval()
    try:
        with torch.no_grad():
            return module(x.clone())
    except Exception as error:
        raise ConfigError(
            f"model: fails on a batch of shape {tuple(x.shape)} and type {x.dtype}: {one_line(error)}"
        ) from error


def check_trainable(module: nn.Module) -> None:
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trainable:
        raise ConfigError("model: has no trainable parameter")
    for name, parameter in trainable.items():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"model: the lazy parameter {name} is never used, so it has no shape")
        if parameter.dtype != torch.float32:
            raise ConfigError(f"model: the trainable parameter {name} is {parameter.dtype}, not torch.float32")


def every_tensor(module: nn.Module) -> dict[str, Tensor]:
    """Trainable or not, persistent or not."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def load_weights(module: nn.Module, path: str) -> None:
    """Load a `state_dict` that fits exactly. A tied tensor may be there under any of its names."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ConfigError(f"init_weights={path}: {'is a folder, not a file' if file.is_dir() else 'no such file'}")
    try:
        found = safetensors.torch.load_file(file)
    except (safetensors.SafetensorError, OSError) as error:
        raise ConfigError(f"init_weights={path}: not a whole safetensors file ({one_line(error)})") from None
    fill(module.state_dict(keep_vars=True), found, f"init_weights={path}")


@torch.no_grad()
def fill(wanted: dict[str, Tensor], found: dict[str, Tensor], source: str) -> None:
    """Copy `found` into a module's own tensors, or say by name why they don't fit."""
    given = {id(wanted[name]): tensor for name, tensor in found.items() if name in wanted}
    known = {name: tensor for name, tensor in found.items() if name in wanted}
    faults = {
        "missing": [name for name, tensor in wanted.items() if id(tensor) not in given],
        "unexpected": [name for name in found if name not in wanted],
        "wrong shape": [
            f"{name} {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}"
            for name, tensor in known.items()
            if tensor.shape != wanted[name].shape
        ],
        "tied but unequal": [
            name for name, t in known.items() if t is not (tie := given[id(wanted[name])]) and not torch.equal(t, tie)
        ],
        "not finite": [name for name, t in known.items() if wanted[name].requires_grad and not t.isfinite().all()],
    }
    if listed := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise ConfigError(f"{source} doesn't fit the model. " + ". ".join(listed))
    for tensor in wanted.values():
        tensor.copy_(given[id(tensor)])


def _some(names: list[str]) -> str:
    return "; ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
