"""The multiplications that a model is counted for, against hand-worked numbers."""

import pytest
import torch
from conftest import config_of
from torch import nn

from simulator.engine.counting.cost import Cost, Counter
from simulator.engine.stacked.trial import try_recording
from simulator.federation import packing
from simulator.job import execution
from simulator.job.prepare import prepare

TOKENS, WIDTH = 6, 16
# Four projections, a hidden layer four times as wide, and attention's scores and sums.
BLOCK = TOKENS * (4 + 2 * 4) * WIDTH**2 + 2 * TOKENS**2 * WIDTH


@pytest.mark.parametrize(
    ("module", "shape", "products"),
    [
        (nn.Linear(5, 3), (5,), 5 * 3),
        (nn.Conv2d(4, 6, 3, groups=2), (4, 7, 7), 6 * 5 * 5 * (2 * 3 * 3)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (4, 5, 5), 4 * 5 * 5 * (6 * 3 * 3)),
        (nn.LSTM(5, 3, batch_first=True), (TOKENS, 5), TOKENS * 4 * 3 * (5 + 3)),
        (nn.GRU(5, 3, batch_first=True), (TOKENS, 5), TOKENS * 3 * 3 * (5 + 3)),
        (nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True), (TOKENS, WIDTH), BLOCK),
        (nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.1, batch_first=True), (TOKENS, WIDTH), BLOCK),
    ],
)
def test_a_layers_products_are_counted(module, shape, products):
    assert Cost.count(module, torch.zeros(4, *shape)).products == products


def test_layers_that_are_not_torchs_own_are_counted():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_positions": TOKENS, "n_embd": WIDTH, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    assert Cost.count(model, torch.zeros(4, TOKENS, dtype=torch.long)).products == 2 * BLOCK + TOKENS * WIDTH * 50


@pytest.mark.parametrize(("cohort", "fitting", "size"), [(20, 3, 2), (100, 14, 13), (50, 64, 25), (7, 1, 1)])
def test_a_cohort_is_cut_into_an_even_number_of_packs_where_it_can_be(cohort, fitting, size):
    assert packing.automatic_size(packing.CPU_BYTES // fitting + 1, cohort, on_cpu=True) == size


@pytest.mark.parametrize(("model", "is_dense"), [("mlp", True), ("fedpac_cnn", False)])
def test_the_trial_tells_a_dense_model_which_an_npu_stacks(monkeypatch, model, is_dense):
    found = []
    monkeypatch.setattr(execution, "try_recording", lambda *given: found.append(try_recording(*given)) or found[0])
    prepare(config_of(f"device=cpu model={model}"))
    assert found[0].is_dense == is_dense


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), (4, 7, 7)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (4, 5, 5)),
        (nn.LSTM(5, 3, batch_first=True), (TOKENS, 5)),
        (nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True), (TOKENS, WIDTH)),
    ],
)
def test_a_backward_pass_takes_two_products_for_each_of_the_forward_pass(module, shape):
    x = torch.zeros(4, *shape, requires_grad=True)
    with Counter() as forward:
        output = module(x)
    with Counter() as backward:
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert backward.products == 2 * forward.products > 0
