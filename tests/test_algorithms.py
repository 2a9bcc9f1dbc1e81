"""What must hold for every algorithm. A new one is covered by being listed in ALGORITHMS."""

import pytest
import torch
from conftest import STATEFUL, clients_of, custom

from simulator.algorithms import ALGORITHMS

UNDER_DDP = ["centralized"]


@pytest.fixture(params=ALGORITHMS)
def algorithm(request):
    if request.param == "custom":
        return f"{STATEFUL} server.momentum=0.5"
    return f"algorithm={request.param}" + " server.momentum=0.5" * ALGORITHMS[request.param].has_server_step


without_ddp = pytest.mark.parametrize("algorithm", [n for n in ALGORITHMS if n not in UNDER_DDP], indirect=True)

DIGITS = (
    "rounds=4 partition=dirichlet partition.clients=30 clients_per_round=24 system.stragglers=0.25 local.epochs=2 "
    "local.batch_size=16 local.momentum=0.5 data.val_fraction=0.1 schedule=cosine"
)
RANDOM_LAYERS = custom("NormedWithDropout +model.inputs=64 +model.classes=10")


def test_stacked_equals_serial(run, algorithm):
    stacked, serial = (run(DIGITS, algorithm, f"engine={engine}") for engine in ("stacked", "serial"))
    torch.testing.assert_close(stacked.weights, serial.weights, atol=1e-5, rtol=0)


@without_ddp
@pytest.mark.parametrize(
    "case",
    [
        "pack_size=2 eval.metrics=[dissimilarity]",
        "clients_per_round=2",
        f"{RANDOM_LAYERS} engine=stacked pack_size=3",
        f"{RANDOM_LAYERS} engine=serial",
        "model=lenet5 rounds=2 threads=2 pack_size=6",
    ],
    ids=["many packs", "fewer clients than ranks", "random layers", "serial", "convolutions"],
)
def test_any_number_of_ranks_gives_the_same_bits(run, algorithm, case):
    one, two, three = (run(DIGITS, algorithm, case, nprocs=nprocs) for nprocs in (1, 2, 3))
    assert [result.summary["world_size"] for result in (one, two, three)] == [1, 2, 3]
    assert one.outcome == two.outcome == three.outcome


@without_ddp
def test_a_module_that_uses_global_generators_gives_the_same_bits(run, npz, algorithm):
    arrays = clients_of([5, 9, 4, 7] * 2)
    common = npz(**arrays, x_test=arrays["x"], y_test=arrays["y"]), custom("Noisy"), algorithm, "rounds=2 pack_size=2"
    assert run(*common).outcome == run(*common, nprocs=3).outcome


@pytest.mark.parametrize(
    "case", [f"{RANDOM_LAYERS} pack_size=4", f"{RANDOM_LAYERS} engine=serial"], ids=["stacked", "serial"]
)
def test_resumed_equals_uninterrupted(run, algorithm, case):
    usual, first, second = (2, 2, 2) if algorithm.split()[0].removeprefix("algorithm=") in UNDER_DDP else (1, 2, 3)
    whole = run(DIGITS, algorithm, case, "rounds=6", nprocs=usual)
    part = run(DIGITS, algorithm, case, "rounds=3 schedule.rounds=6", nprocs=first)
    run("resume=true rounds=4", nprocs=second, folder=part.path)
    assert run("resume=true rounds=6", nprocs=usual, folder=part.path).outcome == whole.outcome


def test_another_seed_gives_another_run(run, algorithm):
    assert run(DIGITS, algorithm, "rounds=1").model_bytes != run(DIGITS, algorithm, "rounds=1 seed=1").model_bytes
