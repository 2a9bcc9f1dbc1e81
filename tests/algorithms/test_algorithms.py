"""What must hold for every algorithm. A new one is covered by its `@option`."""

import itertools

import pytest
import torch
from cases import DIGITS, UNDER_DDP, WITHOUT_GLOBAL_MODEL, WITHOUT_LABELS, on_both_engines, with_random_layers
from conftest import clients_of, custom, some

from simulator.config.config import GROUPS

FEW = ("fedavg", "fedpac", "fedgkt", "feddct", "pfedme", "heterofl", "custom")
every = pytest.mark.parametrize("name", GROUPS["algorithm"])
without_ddp = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FEW else pytest.mark.slow)
        for name in GROUPS["algorithm"]
        if name not in UNDER_DDP
    ],
)


@every
def test_stacked_equals_serial(shared_run, name):
    stacked, serial = (shared_run(DIGITS, some(name), f"engine={engine}") for engine in ("stacked", "serial"))
    assert name == "centralized" or stacked.summary["routes"].keys() <= {"recorded", "compiled"}
    found, expected = ([name in WITHOUT_GLOBAL_MODEL or each.weights, each.personal] for each in (stacked, serial))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@every
@pytest.mark.parametrize(("precision", "engine"), [("bf16", "stacked"), ("fp16", "serial")])
def test_mixed_precision_trains_alike(run, shared_run, name, precision, engine):
    common = DIGITS, some(name), f"engine={engine}"
    full = shared_run(*common).metrics[1]["train/loss"]
    mixed = run(*common, f"rounds=2 schedule.rounds=3 precision={precision}").summary["train/loss"]
    # SimSiam's loss is a cosine, which starts near 0.
    assert mixed == pytest.approx(full, rel=0.02, abs=1e-3)
    assert mixed != full


@without_ddp
def test_any_number_of_ranks_gives_the_same_bits(run, few_digits, name):
    common = few_digits, some(name), "pack_size=2 eval.every=0 data.crop_padding=1"
    common += ("data.augment=crop" if name in WITHOUT_LABELS else "eval.finetune.epochs=1 data.augment=[crop,mixup]",)
    one, two, three = (run(*common, nprocs=nprocs) for nprocs in (1, 2, 3))
    assert [result.summary["world_size"] for result in (one, two, three)] == [1, 2, 3]
    assert one.outcome == two.outcome == three.outcome


@without_ddp
def test_fewer_clients_than_ranks_give_the_same_bits(run, few_digits, name):
    one, three = (run(few_digits, some(name), "clients_per_round=2", nprocs=nprocs) for nprocs in (1, 3))
    assert three.summary["world_size"] == 3
    assert one.outcome == three.outcome


@pytest.mark.parametrize("case", ["model=lenet5 threads=2 pack_size=6", "pack_size=2 eval.metrics=[dissimilarity]"])
def test_convolutions_threads_and_dissimilarity_give_the_same_bits(run, few_digits, case):
    one, two, three = (run(few_digits, some("fedprox"), case, "rounds=2", nprocs=nprocs) for nprocs in (1, 2, 3))
    assert one.outcome == two.outcome == three.outcome


@pytest.mark.parametrize("name", ["fedavg", "fedpac", "ditto", "custom"])
def test_a_module_that_uses_global_generators_gives_the_same_bits(run, npz, name):
    arrays = clients_of([5, 9, 4, 7] * 2)
    common = npz(**arrays, x_test=-arrays["x"], y_test=arrays["y"]), custom("Noisy"), some(name), "rounds=2 pack_size=2"
    assert run(*common).outcome == run(*common, nprocs=3).outcome


@pytest.mark.parametrize(
    ("name", "engine"), on_both_engines(GROUPS["algorithm"], "stacked pack_size=3", "serial", FEW, pytest.mark.slow)
)
def test_resumed_on_other_ranks_equals_uninterrupted(run, few_digits, name, engine):
    """With random layers, whose draws must depend on neither."""
    common = few_digits, some(name), with_random_layers(name), f"engine={engine}"
    usual, first, second = (2, 2, 2) if name in UNDER_DDP else (1, 2, 3)
    whole, part = run(*common, "rounds=5", nprocs=usual), run(*common, "rounds=2 schedule.rounds=5", nprocs=first)
    assert part.summary["world_size"] == first
    assert run("resume=true rounds=4", nprocs=second, folder=part.path).summary["world_size"] == second
    assert run("resume=true rounds=5", nprocs=usual, folder=part.path).outcome == whole.outcome


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        *itertools.product(["fedavg", "fedpac"], ["clients_per_round=3", "local.shuffle=true", "model.dropout=0.3"]),
        ("centralized", "local.shuffle=true"),
        ("centralized", "model.dropout=0.3"),
    ],
)
def test_another_seed_gives_other_draws_from_the_same_first_weights_and_split(run, npz, name, draw):
    fixed = npz(**clients_of([8] * 10)), "local.shuffle=false local.batch_size=4"
    first = run(*fixed, "rounds=0").path / "model.safetensors"
    fixed += (f"algorithm={name} rounds=1 init_weights={first}",)
    assert run(*fixed).model_bytes == run(*fixed, "seed=1").model_bytes, "something else is drawn"
    assert run(*fixed, draw).model_bytes != run(*fixed, draw, "seed=1").model_bytes
