"""Refusing a model whose output depends on Python state that its own `forward` changes.

Such state passes from client to client within a process, and no checkpoint has it. So the result would depend on
the number of ranks, and on where the run was resumed. A cache, or a count that is only logged, is fine.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from simulator.custom import seeded
from simulator.data.tensors import Tensors, cloned, map_tensors
from simulator.errors import ConfigError
from simulator.record.python_state import PythonState
from simulator.torch_internals import buffer_table, tree_leaves

# A count that has passed any warm-up, and is a multiple of the usual periods.
LATE = 720_720_000


def check_stateless(module: nn.Module, x: Tensors) -> None:
    """`module` is as a rank first has it. Its weights and its Python values are left as they were."""
    state, modes = PythonState(module), {layer: layer.training for layer in module.modules()}
    trainable = (each for each in module.parameters() if each.requires_grad)
    weights = [(each, each.detach().clone()) for each in (*trainable, *module.buffers())]
    buffers = {layer: dict(buffer_table(layer)) for layer in module.modules()}
    plain = {path: (tensor, _hashed([tensor])) for path, tensor in state.tensors.items()}

    def outcome(batch: Tensors, is_training: bool) -> str | None:
        """None if it fails, which is for the later trials to tell."""
        try:
            with seeded(0):
                return _outcome(module, batch, is_training)
        except Exception:
            return None
        finally:
            module.zero_grad()
            for layer, mode in modes.items():
                layer.training = mode
                buffer_table(layer).update({name: each for name, each in buffers[layer].items() if each is not None})
            for tensor, saved in weights:
                if tensor.shape == saved.shape and not torch.equal(tensor, saved):
                    tensor.data.copy_(saved)

    def differs() -> bool:
        return any(first and outcome(x, is_training) not in (first, None) for is_training, first in firsts.items())

    module.zero_grad()
    try:
        firsts, changed = dict[bool, str | None](), list[str]()
        for is_training in (True, False):
            firsts[is_training] = outcome(x, is_training)
            changed += state.changed()
        changed += [path for path, (tensor, was) in plain.items() if _hashed([tensor]) != was]
        if drawn := [path for path in changed if path in state.generators]:
            raise ConfigError(
                f"model: forward draws from a generator of its own, {drawn[0]}, so the result would vary with nprocs "
                "and on resume. Draw from the global one, as torch.rand(()) does, which is seeded for each client"
            )
        if not changed:
            return
        outcome(map_tensors(lambda each: each.flip(0)[: max(2, len(each) - 1)], x), True)
        if name := _read_back(state, changed, differs):
            raise ConfigError(
                f"model: forward changes {name}, and its output or gradient depends on that, so the result would vary "
                "with nprocs and on resume. Keep it in a buffer, with self.register_buffer(NAME, TENSOR)"
            )
    finally:
        state.undo()


def _read_back(state: PythonState, changed: list[str], differs: Callable[[], bool]) -> str | None:
    """What makes the same batch give another outcome, now or late in a run."""
    if differs():
        return " and ".join(list(dict.fromkeys(changed))[:3])
    for path, first, now, write in state.changed_numbers():
        for late in (LATE - 1, LATE):
            write(late if now > first else -late)
            if differs():
                return path
        write(now)
    return None


def _outcome(module: nn.Module, x: Tensors, is_training: bool) -> str:
    """A hash of the outputs and the gradients."""
    with torch.set_grad_enabled(is_training):
        outputs = [each for each in tree_leaves(module.train(is_training)(cloned(x))) if isinstance(each, Tensor)]
        if is_training and (learning := [each for each in outputs if each.requires_grad]):
            # From scalars, since torch imports SymPy to check the shape of a given gradient.
            torch.autograd.backward([(each * torch.rand_like(each)).sum().real for each in learning])
    return _hashed([*outputs, *(each.grad for each in module.parameters())])


def _hashed(values: list[object]) -> str:
    digest = hashlib.sha1()
    for tensor in (each for each in values if isinstance(each, Tensor)):
        digest.update(tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
