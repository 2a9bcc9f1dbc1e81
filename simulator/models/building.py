"""Making a run's module: seeded, fitted to the data, and loaded from a file where one is given."""

import contextlib
import hashlib
import itertools
import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from simulator import randomness
from simulator.data.tensors import Tensors, cloned, shown
from simulator.errors import ConfigError, naming, needs_memory
from simulator.models.architecture import Architecture
from simulator.models.modes import release_modes
from simulator.models.outputs import Output, first_of, hand_over
from simulator.models.parts import find_head
from simulator.models.tying import named_aliases, owners, tie, untie
from simulator.models.unpacking import remove_unpacking
from simulator.models.weight_files import read_weights
from simulator.notes import Notes, some
from simulator.torch_internals import hook_table, pre_hook_table

PUBLISHED = "_published_weights"
COPIES = 4  # Of its weights, the fewest that the host holds at once when a run starts.


def build(architecture: Architecture, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    randomness.seed_globals(randomness.key(seed, "model"), torch.device("cpu"))
    return tie(architecture.build(shape, classes)).cpu()


@contextlib.contextmanager
def within_memory(room: int, advice: str) -> Iterator[None]:
    """For a block that builds models: refuse them once they outgrow `room` bytes, before the weights are drawn."""
    alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
    total = 0

    def count(layer: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal total
        if nn.parameter.is_lazy(parameter) or not parameter.is_cpu or parameter.layout != torch.strided:
            return
        alive[id(parameter)], total = parameter, total + parameter.nbytes
        # Some may have been tied, replaced or dropped since they were counted.
        if COPIES * total > room and COPIES * (total := sum(each.nbytes for each in alive.values())) > room:
            raise MemoryError

    with needs_memory("the model", advice, ConfigError), register_module_parameter_registration_hook(count):
        yield


def try_out(module: nn.Module, x: Tensors) -> object:
    """The module's output for a batch, or the first of several. This also gives lazy layers their shapes.

    A module that has no `Output` yet returns just that from now on.
    """
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise ConfigError(
                f"model: the trainable parameter {name} is {parameter.dtype}, not torch.float32. "
                "Call .float() on the module, and choose the arithmetic with the key precision"
            )
    module.eval()
    with naming(f"model: fails on a batch of {shown(x)}", Exception), torch.no_grad():
        output = module(cloned(x))
    if not any(isinstance(hook, Output) for hook in hook_table(module).values()):
        hand_over(module, Output())
    return first_of(output)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module, which takes and returns what its `forward` does again, and whose layers have their own classes."""
    remove_unpacking(release_modes(untie(module)).modules())
    for layer in module.modules():
        hand_over(layer, None)
    return module


@contextlib.contextmanager
def as_written(module: nn.Module) -> Iterator[None]:
    """In this block the module itself takes and returns what its `forward` does."""
    tables, own = (pre_hook_table(module), hook_table(module)), vars(module).get("forward")
    hooks = [dict(table) for table in tables]
    remove_unpacking([hand_over(module, None)])
    try:
        yield
    finally:
        for table, kept in zip(tables, hooks, strict=True):
            table.clear()
            table.update(kept)
        if own:
            vars(module)["forward"] = own


def mark_published(module: nn.Module, weights: Iterable[Tensor]) -> nn.Module:
    """Those of these `weights` that are frozen can be loaded again by name, so no run keeps them."""
    frozen = {id(weight) for weight in weights if not weight.requires_grad}
    vars(module)[PUBLISHED] = {name for name, p in module.named_parameters(remove_duplicate=False) if id(p) in frozen}
    return module


def unpublished(module: nn.Module, tensors: Mapping[str, Tensor], kept: Collection[str] = ()) -> dict[str, Tensor]:
    """Those of the module's `tensors` that a run keeps. A quantised weight has some more, under its own name."""
    names = vars(module).get(PUBLISHED, set()) - set(kept)
    return {name: t for name, t in tensors.items() if re.sub(r"(?<=\.weight)\..*", "", name) not in names}


def saved_state(module: nn.Module, kept: Collection[str] = ()) -> dict[str, Tensor]:
    """The very tensors of its `state_dict`, without the published ones that are not `kept`."""
    return unpublished(module, module.state_dict(keep_vars=True), kept)


def frozen_parameters(module: nn.Module) -> dict[str, Tensor]:
    return unpublished(module, {name: p.detach() for name, p in module.named_parameters() if not p.requires_grad})


@contextlib.contextmanager
def watching_state(module: nn.Module) -> Iterator[list[str]]:
    """For a block that calls `forward` in training mode: object to state that would pass from client to client.

    Afterwards, the list names the buffers that have changed.
    """

    def frozen() -> dict[str, bytes]:
        named = frozen_parameters(module).items()
        return {
            name: hashlib.sha1(p.contiguous().view(-1).view(torch.uint8).numpy().data).digest() for name, p in named
        }

    module.train()
    parameters, moved = frozen(), list[str]()
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    yield moved
    moved += [name for name, buffer in module.named_buffers() if not torch.equal(buffer, buffers.get(name, buffer))]
    if changed := [name for name, mark in frozen().items() if parameters.get(name) != mark]:
        raise ConfigError(f"model: forward changes the frozen parameter {changed[0]}; make it a buffer")


def model_hash(module: nn.Module) -> str:
    """A hash of the module's layers and their settings."""
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(module)).encode()).hexdigest()[:16]


def check_trainable(module: nn.Module) -> None:
    for name, value in (every_tensor(module) | module.state_dict(keep_vars=True)).items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ConfigError(f"model: {name} is not a dense tensor, and safetensors can keep nothing else")
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trainable:
        raise ConfigError("model: has no trainable parameter")
    for name, parameter in trainable.items():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"model: the lazy parameter {name} is never used, so it has no shape")


def every_tensor(module: nn.Module, kept: Collection[str] = ()) -> dict[str, Tensor]:
    """Trainable or not, persistent or not. Of the published ones, only those that are `kept`."""
    return unpublished(module, dict(itertools.chain(module.named_parameters(), module.named_buffers())), kept)


def load_weights(module: nn.Module, path: str, x: Tensors, notes: Notes) -> list[str]:
    """Load a `state_dict` that fits exactly, or the backbone of a self-supervised run. `x` is a batch for the module.

    A tied tensor may be there under any of its names. Returns the names in the file.
    """
    source = f"init_weights={path}"
    found = read_weights(path, source)
    wanted = saved_state(module, found)
    if _has_projector(found) and not _has_projector(wanted):
        found = {name.removeprefix("backbone."): t for name, t in found.items() if name.startswith("backbone.")}
        steps = find_head(module, x, None, "task.head").split(".")
        around = [".".join([*steps[:depth], ""]) for depth in range(1, len(steps) + 1)]
        if head := next((layer for layer in around if not any(name.startswith(layer) for name in found)), None):
            wanted = {name: tensor for name, tensor in wanted.items() if not name.startswith(head)}
            notes.info(f"the backbone comes from {path}, and the layer {head[:-1]} is new")
    _fill_tied(module, wanted, found, source)
    return list(found)


def _fill_tied(module: nn.Module, wanted: dict[str, Tensor], found: dict[str, Tensor], source: str) -> None:
    """`fill`, where an alias may be left out, and so may an owner of which an alias holds all."""
    aliases, owner = named_aliases(module), owners(module)
    shared = {id(alias.owner) for alias in aliases.values()}
    tied = {name: tensor for name, tensor in wanted.items() if id(owner[name]) in shared}
    given = [name for name in tied if name in found]
    whole = {id(owner[name]) for name in given if tied[name].numel() == owner[name].numel()}
    spare = {name for name in tied if name not in found and (name in aliases or id(owner[name]) in whole)}
    fill({name: tensor for name, tensor in wanted.items() if name not in spare}, found, source)
    if unequal := [name for name in given if not torch.equal(tied[name], found[name].to(tied[name].dtype))]:
        raise ConfigError(f"{source} doesn't fit the model. tied but unequal: {some(unequal, '; ', 5)}")


def load_checkpoint(module: nn.Module, found: dict[str, Tensor], source: str) -> list[str]:
    """Checkpoints from before version 0.3 hold the aliases too. Those are dropped; returns the ones that differed."""
    aliases = {name: alias for name, alias in named_aliases(module).items() if name in found}
    fill(every_tensor(module, found), {name: tensor for name, tensor in found.items() if name not in aliases}, source)
    return [name for name, alias in aliases.items() if not torch.allclose(alias.of(alias.owner), found[name])]


def _has_projector(tensors: dict[str, Tensor]) -> bool:
    return any(name.startswith("projector.") for name in tensors)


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
            name for name, t in known.items() if t is not (last := given[id(wanted[name])]) and not torch.equal(t, last)
        ],
        "not finite": [name for name, t in known.items() if wanted[name].requires_grad and not t.isfinite().all()],
    }
    if listed := [f"{fault}: {some(names, '; ', 5)}" for fault, names in faults.items() if names]:
        raise ConfigError(f"{source} doesn't fit the model. " + ". ".join(listed))
    for tensor in wanted.values():
        tensor.copy_(given[id(tensor)])
