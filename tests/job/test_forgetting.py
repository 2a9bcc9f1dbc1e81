"""`fedstack forget`, and its three methods."""

import itertools

import numpy as np
import pytest
import torch
from conftest import BOWL, SLOPE, Run, after, clients_of, position, rounds_of, slopes

from simulator.cli.main import main
from simulator.unlearning.federaser import with_lengths


def forget(run, *words):
    new = run.path.with_name(f"{run.path.name}-{len(list(run.path.parent.iterdir()))}")
    assert not main(["forget", str(run.path), *words, f"run_dir={new}", "nprocs=1"])
    return Run(new)


def test_retraining_keeps_the_others_cohorts_and_batches(run, npz):
    common = f"{npz(**clients_of([7] * 12))} clients_per_round=3 rounds=3 local.batch_size=3"
    common += " system.stragglers=0.4 data.normalize=true"

    def cohorts(more):
        return [
            fed.stats.askings[0].cohort.clients.tolist()
            for fed, _, _ in itertools.islice(rounds_of(f"{common} {more}"), 1, 4)
        ]

    drawn, first = cohorts(""), run(common)
    leaver, never = drawn[1][0], min(set(range(12)).difference(*drawn))
    assert cohorts(f"forget=retrain forget.clients=[{leaver}]") == [[k for k in own if k != leaver] for own in drawn]
    assert forget(first, f"clients=[{never}]").model_bytes == first.model_bytes
    without = forget(first, f"clients={leaver}", "method=retrain")
    distance = sum((w - first.weights[name]).square().sum() for name, w in without.weights.items()) ** 0.5
    found = without.summary["forgetting"]
    assert (found["original"]["distance"], found["retrain"]["distance"]) == (pytest.approx(distance.item()), 0)
    assert distance > 0


def test_a_retrained_model_does_not_depend_on_the_leavers_samples(run, npz):
    arrays = clients_of([7, 8, 9])
    other = arrays | {"x": np.where(arrays["client"][:, None] == 1, 5, arrays["x"])}
    one, two = (
        run(npz(**own), "algorithm=scaffold rounds=3 forget=retrain forget.clients=[1]") for own in (arrays, other)
    )
    assert one.model_bytes == two.model_bytes


def test_federaser_by_hand(npz):
    assert with_lengths(torch.tensor([[0.0, 2], [0, 0]]), torch.tensor([5.0, 5])).tolist() == [[0, 5], [0, 0]]
    # Each step adds minus a sample's features. Half the epochs go half as far, and the old length makes up for it.
    overrides = f"{slopes(npz, [[1, 2], [3, 6], [2, 1]], [0, 1, 2])} {SLOPE} local.epochs=4"
    overrides += " forget=federaser forget.clients=[2]"
    fed, state = after(2, overrides)
    assert position(state) == pytest.approx([-16, -32])
    assert position(state["run"]) == pytest.approx([-8 * 6 / 3, -8 * 9 / 3])
    assert (fed.metrics["bytes/up"], fed.stats.steps) == (2 * 8, 2 * 2)
    assert position(after(3, f"{overrides} forget.interval=2")[1]) == pytest.approx([-16, -32])


def test_federaser_at_full_work_is_the_run_if_the_leaver_was_never_drawn(run, npz):
    common = f"{npz(**clients_of([7] * 12))} clients_per_round=2 rounds=3 local.batch_size=3 algorithm=fedprox"
    drawn = [fed.stats.askings[0].cohort.clients for fed, _, _ in itertools.islice(rounds_of(common), 1, 4)]
    erased = run(common, f"forget=federaser forget.ratio=1 forget.clients=[{np.setdiff1d(range(12), drawn)[0]}]")
    torch.testing.assert_close(erased.weights, run(common).weights)


class Line(torch.nn.Module):
    """Its loss is w times the sample. It starts at 0, and a random one is 3."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def reset_parameters(self):
        self.w.data.fill_(3)

    def forward(self, x):
        return torch.cat([0 * x, self.w * x], 1)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("forget.distance=1", 1.5),  # The models are 0, 3 and 6, and the last is far from the reference already.
        ("forget.distance=99 forget.epochs=2", 1.5 - 0.05 - 0.095),  # A gradient of -6 is clipped to -5.
        ("forget.distance=20.5", 1.5 - 0.05),
        ("forget.distance=99 forget.lr=1", 1.5 - (1.5**2 / 3) ** 0.5),
    ],
)
def test_ascent_by_hand(npz, more, expected):
    data = npz(x=np.float32([[0], [-3], [-6]]), y=[0, 0, 0], client=[0, 1, 2])
    model = BOWL.replace("nets.Bowl", f"{__name__}.Line")
    assert after(1, f"{data} {model} forget=ascent forget.clients=[2] {more}")[1]["model"]["w"].item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("method", ["retrain", "federaser", "ascent"])
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, few_digits, method):
    common = few_digits, f"forget={method} forget.clients=[1,4] schedule.rounds=4 pack_size=2"
    part = run(*common, "rounds=2", nprocs=2)
    assert run("resume=true rounds=4", folder=part.path).outcome == run(*common, "rounds=4").outcome


@pytest.mark.parametrize("method", ["federaser", "ascent"])
def test_the_summary_compares_with_retraining_and_the_backdoor_goes(shared_run, method):
    first = shared_run("+experiment=forget eval.every=0")
    (attacker,) = (
        line.split(",")[0]
        for line in (first.path / "clients.csv").read_text().splitlines()
        if line.split(",")[2] == "1"
    )
    found = forget(first, f"clients=[{attacker}]", f"method={method}").summary["forgetting"]
    assert list(found) == ["original", method, "retrain"]
    assert found[method]["test/attack_success"] < 0.5 * found["original"]["test/attack_success"]
    assert found[method]["test/accuracy"] > 0.9
    assert found[method]["clock/seconds"] < 0.6 * found["retrain"]["clock/seconds"]


def test_what_cant_be_forgotten_is_refused_and_leaves_no_folder(run, npz, capsys, tmp_path):
    arrays = clients_of([5, 6, 7])
    first = run(data := npz(**arrays), "rounds=1 algorithm=scaffold")
    second = forget(first, "clients=[0]")

    def refusal(of, *words):
        assert main(["forget", str(of.path), *words, f"run_dir={tmp_path}/new"]) == 2
        assert not (tmp_path / "new").exists()
        return capsys.readouterr().err

    assert "there is no client 7" in refusal(first, "clients=[7]")
    assert "and not all" in refusal(first, "clients=[0,1,2]")
    assert "needs the clients' ids" in refusal(first)
    assert "Did you mean ascent" in refusal(first, "clients=[0]", "method=assent")
    assert "Retraining serves any algorithm" in refusal(first, "clients=[0]", "method=federaser")
    assert "has forgotten clients already" in refusal(second, "clients=[1]")
    np.savez(data.split()[1].partition("=")[2], **arrays | {"x": -arrays["x"]})
    assert "the data has changed" in refusal(first, "clients=[0]")
