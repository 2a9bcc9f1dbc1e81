"""The check at start-up that stacking, and padding, change nothing for this model."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from simulator.engine.batches import Batch
from simulator.engine.fusion import Fusion, OneClient
from simulator.engine.gradients import Gradients
from simulator.engine.options import FitOptions
from simulator.engine.stacked import compiled
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.layers import NoDropout
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.engine.weights import Weights
from simulator.errors import one_line
from simulator.randomness import global_states, seed_globals

CLIENTS, REAL, PADDING = 2, 4, 2
SAMPLES = CLIENTS * (REAL + 2 * PADDING)

# How far a gradient may be off, as a share of its norm.
STRICT, LENIENT = 1e-3, 5e-2


class Unstackable(Exception):
    """Why a model can't be stacked."""


class _Fails(Unstackable):
    """A pass raised an error."""


def check_stackable(trainer: StackedTrainer, x: Tensor, y: Tensor) -> StackingOptions:
    """The short cuts that leave this model's results alone, judged on SAMPLES samples. Raises Unstackable.

    The module is spoilt for training.
    """
    for name, parameter in trainer.module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Unstackable(f"{name} has a gradient hook")
    x, y = x.unflatten(0, (CLIENTS, -1)), y.unflatten(0, (CLIENTS, -1))
    stacking = _in_training(trainer, x, y)
    if trainer.task.mixes_samples:
        stacking = replace(stacking, allow_padding=False)
    with contextlib.suppress(Exception):
        return replace(stacking, allow_apply=_evaluates_alike(trainer, x, y, REAL + PADDING * stacking.allow_padding))
    return stacking


def with_kernels(trainer: StackedTrainer, stacking: StackingOptions, x: Tensor, y: Tensor) -> StackingOptions:
    """Add the compiled kernels that this model can use. It comes after `check_stackable`, on the same samples."""
    x, y = (tensor.unflatten(0, (CLIENTS, -1))[:, :REAL] for tensor in (x, y))
    if stacking.allow_chain:
        chain = Chain.find(trainer.module.train(), trainer.layout, x[0].clone())
        return replace(stacking, compiles_chain=chain is not None and compiled.suits(trainer, chain))
    with contextlib.suppress(Exception):
        return replace(stacking, fuses=_fuses_alike(trainer, x, y))
    return stacking


def _fuses_alike(trainer: StackedTrainer, x: Tensor, y: Tensor) -> bool:
    """Whether there is a convolution to fuse, and that leaves the outputs and the gradients as they are."""
    _reseed()
    weights, fusion, module = _disturbed(trainer), Fusion(OneClient()), trainer.module.eval()
    with torch.no_grad():
        found = fusion.run(module, x[0].clone())
        if not (fusion.count and (found - (expected := module(x[0].clone()))).norm() <= STRICT * expected.norm()):
            return False
    module.train()
    passes = []
    for fuses in (True, False):
        trainer.mapped.fuses = fuses
        with NoDropout():
            passes.append(_stacked(trainer, None, weights, x, y))
    return _first_difference(passes[0], passes[1], LENIENT) is None


def _evaluates_alike(trainer: StackedTrainer, x: Tensor, y: Tensor, columns: int) -> bool:
    """Whether a stacked pass in evaluation mode gives the plain outputs, and changes and draws nothing."""
    _reseed()
    weights, layout, before = _disturbed(trainer), trainer.layout, global_states(with_torch=True)
    tensors = x[:, :columns].clone(), y[:, :columns], (torch.arange(columns) < REAL).float().expand(CLIENTS, -1)
    stack = layout.stacked(weights, CLIENTS)
    found = trainer.mapped.measure(lambda module, x, *_: {"": module(x)}, {}, stack, tensors, columns > REAL)[""]
    for client in range(CLIENTS):
        layout.load({name: w[client] for name, w in weights.items()})
        with torch.no_grad():
            expected = trainer.module.eval()(x[client, :REAL].clone())
        if not (found[client, :REAL] - expected).norm() <= STRICT * expected.norm():
            return False
        if not all(torch.equal(layout.held()[name], weights[name][client]) for name in layout.buffers):
            return False
    return global_states(with_torch=True) == before


def _in_training(trainer: StackedTrainer, x: Tensor, y: Tensor) -> StackingOptions:
    with contextlib.suppress(Unstackable):
        if (stacking := _compare(trainer, x, y, STRICT)).allow_padding:
            return stacking
    # In a deep network, rounding that flips one ReLU can move a gradient by several per cent. So float64 decides.
    try:
        trainer.module.double()
        return _compare(trainer, x.double() if x.is_floating_point() else x, y, STRICT)
    except _Fails:
        trainer.module.float()
        return _compare(trainer, x, y, LENIENT)
    finally:
        trainer.module.float()


def _compare(trainer: StackedTrainer, x: Tensor, y: Tensor, tolerance: float) -> StackingOptions:
    _reseed()
    weights, real = _disturbed(trainer), list(range(REAL))

    def stacked(columns: list[int], chain: Chain | None = None) -> Weights:
        return _stacked(trainer, chain, weights, x[:, columns], y[:, columns])

    def fault(found: Weights) -> str | None:
        return _first_difference(found, expected, tolerance)

    trainer.module.train()
    try:
        trainer.mapped.randomness = "different"
        stacked(real)
        # From here on every pass of every client makes the same draws, so that they can be compared.
        trainer.mapped.randomness = "same"
        for layer in trainer.module.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        with NoDropout() as no_dropout:
            _reseed()
            before = global_states(with_torch=True)
            expected = _plain(trainer, weights, x[:, real], y[:, real])
            draws = global_states(with_torch=True) != before
            if (what := fault(stacked(real))) is not None:
                raise Unstackable(f"{what} differs from a plain pass")
            if draws:
                # A padded batch draws differently, so there is no telling.
                return StackingOptions(allow_padding=False, allow_chain=False)
            one, other = (stacked([*real, *range(start, start + PADDING)]) for start in (REAL, REAL + PADDING))
        allow_padding = fault(one) is None and all(torch.equal(one[k], other[k]) for k in one)
        chain = Chain.find(trainer.module, trainer.layout, x[0].clone()) if trainer.task.has_own_gradient else None
        allow_chain = allow_padding and chain is not None and fault(stacked(real, chain)) is None
        return StackingOptions(allow_padding, allow_chain, has_attention_dropout=no_dropout.was_in_attention)
    except Unstackable:
        raise
    except Exception as error:
        raise _Fails(one_line(error).split(". ")[0]) from error


def _reseed() -> None:
    seed_globals(0, torch.device("cpu"))


def _disturbed(trainer: StackedTrainer) -> Weights:
    """Unlike weights for each client, with no zero left to hide a branch."""
    stack = {name: w.clone() for name, w in trainer.layout.expanded(trainer.layout.copy(), CLIENTS).items()}
    for name in trainer.layout.parameters:
        stack[name] += (
            torch.randn_like(stack[name]) * 0.1 * (stack[name].square().mean().nan_to_num().sqrt().item() or 1)
        )
    return stack


def _stacked(trainer: StackedTrainer, chain: Chain | None, weights: Weights, x: Tensor, y: Tensor) -> Weights:
    weights = {name: w.clone() for name, w in weights.items()}
    shares = ((torch.arange(x.shape[1]) < REAL) / REAL).expand(CLIENTS, -1)
    gradients = Gradients()
    _reseed()
    places = torch.zeros(shares.shape, dtype=torch.long)
    batch = Batch(x, y, places, places, trainer.criterion)
    losses = trainer.backward(chain, weights, batch, FitOptions(0), shares, x.shape[1] > REAL, gradients)
    buffers = {name: weights[name] for name in trainer.layout.buffers}
    return _labelled(losses[:, :REAL], {name: g.tensor() for name, g in gradients.items()}, buffers)


def _plain(trainer: StackedTrainer, weights: Weights, x: Tensor, y: Tensor) -> Weights:
    results = []
    for client in range(CLIENTS):
        trainer.layout.load({name: w[client] for name, w in weights.items()})
        trainer.module.zero_grad()
        _reseed()
        losses = trainer.criterion(trainer.module(x[client].clone()), y[client])
        losses.mean().backward()
        held = trainer.layout.held()
        gradients = {name: g for name in trainer.layout.parameters if (g := held[name].grad) is not None}
        results.append(_labelled(losses, gradients, {name: held[name] for name in trainer.layout.buffers}))
    return {key: torch.stack([result[key] for result in results]) for key in results[0]}


def _labelled(losses: Tensor, gradients: Weights, buffers: Weights) -> Weights:
    results = {"the loss": losses}
    results |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
    results |= {f"the buffer {name}": buffer for name, buffer in buffers.items()}
    return {key: value.detach().double().nan_to_num(0, 0, 0) for key, value in results.items()}


def _first_difference(found: Weights, expected: Weights, tolerance: float) -> str | None:
    # Some gradients are rounding error alone.
    noise = tolerance / 500 * max(float(value.norm()) for key, value in expected.items() if "gradient" in key)
    for key in {**expected, **found}:
        if key not in found or key not in expected:
            return key
        relative, absolute = (tolerance, noise) if "gradient" in key else (1e-3, 1e-6)
        if (found[key] - expected[key]).norm() > relative * expected[key].norm() + absolute:
            return key
    return None
