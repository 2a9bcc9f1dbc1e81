"""What must hold for every algorithm. A new one is covered by being listed in ALGORITHMS."""

import pytest
import torch
from cases import DIGITS, UNDER_DDP, with_random_layers
from conftest import clients_of, custom, some

from simulator.algorithms import ALGORITHMS

WITHOUT_LABELS = ["simclr", "simsiam", "fedgc"]
every = pytest.mark.parametrize("name", ALGORITHMS)
without_ddp = pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in UNDER_DDP])


@every
def test_stacked_equals_serial(run, name):
    stacked, serial = (run(DIGITS, some(name), f"engine={engine}") for engine in ("stacked", "serial"))
    found, expected = ([name == "local" or each.weights, each.personal] for each in (stacked, serial))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@without_ddp
@pytest.mark.parametrize("case", ["many packs", "fewer clients than ranks", "random layers", "serial"])
def test_any_number_of_ranks_gives_the_same_bits(run, name, case):
    overrides = {
        "many packs": "pack_size=2 eval.every=0 data.crop_padding=1 "
        + ("data.augment=crop" if name in WITHOUT_LABELS else "eval.finetune.epochs=1 data.augment=[crop,mixup]"),
        "fewer clients than ranks": "clients_per_round=2",
        "random layers": f"{with_random_layers(name)} engine=stacked pack_size=3",
        "serial": f"{with_random_layers(name)} engine=serial",
    }[case]
    one, two, three = (run(DIGITS, some(name), overrides, nprocs=nprocs) for nprocs in (1, 2, 3))
    assert [result.summary["world_size"] for result in (one, two, three)] == [1, 2, 3]
    assert one.outcome == two.outcome == three.outcome


@pytest.mark.parametrize("case", ["model=lenet5 threads=2 pack_size=6", "pack_size=2 eval.metrics=[dissimilarity]"])
def test_convolutions_threads_and_dissimilarity_give_the_same_bits(run, case):
    one, two, three = (run(DIGITS, some("fedprox"), case, "rounds=2", nprocs=nprocs) for nprocs in (1, 2, 3))
    assert one.outcome == two.outcome == three.outcome


@pytest.mark.parametrize("name", ["fedavg", "fedpac", "ditto", "custom"])
def test_a_module_that_uses_global_generators_gives_the_same_bits(run, npz, name):
    arrays = clients_of([5, 9, 4, 7] * 2)
    common = npz(**arrays, x_test=arrays["x"], y_test=arrays["y"]), custom("Noisy"), some(name), "rounds=2 pack_size=2"
    assert run(*common).outcome == run(*common, nprocs=3).outcome


@every
@pytest.mark.parametrize("engine", ["stacked pack_size=4", "serial"])
def test_resumed_equals_uninterrupted(run, name, engine):
    common = DIGITS, some(name), with_random_layers(name), f"engine={engine}"
    usual, first, second = (2, 2, 2) if name in UNDER_DDP else (1, 2, 3)
    whole, part = run(*common, "rounds=6", nprocs=usual), run(*common, "rounds=2 schedule.rounds=6", nprocs=first)
    run("resume=true rounds=4", nprocs=second, folder=part.path)
    assert run("resume=true rounds=6", nprocs=usual, folder=part.path).outcome == whole.outcome


@every
@pytest.mark.parametrize("precision", ["bf16", "fp16 engine=serial"])
def test_mixed_precision_trains_alike(run, name, precision):
    full, mixed = (run(DIGITS, some(name), f"rounds=2 precision={each}") for each in ("fp32", precision))
    # SimSiam's loss is a cosine, which starts near 0.
    assert mixed.summary["train/loss"] == pytest.approx(full.summary["train/loss"], rel=0.02, abs=1e-3)
    assert mixed.summary["train/loss"] != full.summary["train/loss"]


@every
def test_another_seed_gives_another_run(run, name):
    assert run(DIGITS, some(name), "rounds=1").outcome[0] != run(DIGITS, some(name), "rounds=1 seed=1").outcome[0]
