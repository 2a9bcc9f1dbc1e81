"""Epsilon is true of the saved model: the secret behind the noise, and what else might read the clients' data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import SLOPE, Run, clients_of, config_of, contents, slopes

from simulator.cli.main import configure, main
from simulator.errors import ConfigError
from simulator.job.prepare import prepare

GAUSSIAN = "privacy=gaussian privacy.noise_multiplier=1"
SECRET = "privacy.secret"
both = pytest.mark.parametrize("privacy", [GAUSSIAN, "privacy=dp_sgd"])


def secret_of(result):
    return json.loads((result.path / SECRET).read_text())["value"]


def repeat(result, name, *overrides):
    assert main(["repeat", str(result.path), f"run_dir={result.path.parent / name}", *overrides]) == 0
    return Run(result.path.parent / name)


@both
def test_the_seed_gives_the_noise_only_on_public_data(run, npz, privacy):
    common = slopes(npz, [[0, 0]] * 2, range(2)), SLOPE, "rounds=1", privacy  # The model is the noise alone.
    public, again, private, other = (run(*common, "data.public=true" * (k < 2)) for k in range(4))
    assert public.model_bytes == again.model_bytes
    assert len({each.model_bytes for each in (public, private, other)}) == 3
    assert not (public.path / SECRET).exists()
    assert (private.path / SECRET).stat().st_mode & 0o077 == 0
    forms = secret_of(private).encode(), str(int(secret_of(private), 16)).encode()
    files = [file for file in private.path.rglob("*") if file.is_file()]
    assert [file.name for file in files if any(form in file.read_bytes() for form in forms)] == [SECRET]


def test_the_cohorts_and_the_counts_noise_are_secret_too(run, npz):
    data = slopes(npz, [[0, 0]] * 40, range(40)), SLOPE, GAUSSIAN
    one, two = (run(*data, "rounds=12 clients_per_round=20").metrics for _ in range(2))
    assert [row["train/clients"] for row in one] != [row["train/clients"] for row in two]
    # All take part and are within the clip, so only the noise moves it apart: up to the limit of a share of 1.
    one, two = (run(*data, "rounds=30 privacy.quantile=1 privacy.clip_lr=0.01").metrics for _ in range(2))
    assert one[-1]["privacy/clip"] != two[-1]["privacy/clip"]


@both
def test_a_resume_on_other_ranks_and_a_plain_repeat_keep_the_bits(run, npz, privacy):
    data = npz(**clients_of([6] * 6))
    part = run(data, privacy, "clients_per_round=4 local.batch_size=3 pack_size=2 rounds=1 schedule.rounds=3")
    run("resume=true rounds=3", folder=part.path, nprocs=2)
    whole = repeat(part, "whole", "nprocs=1", "note=again")
    assert (whole.outcome, secret_of(whole)) == (part.outcome, secret_of(part))


def test_no_other_training_gets_the_same_noise(run, npz):
    arrays = clients_of([4, 4])
    first = run(data := npz(**arrays), GAUSSIAN, "rounds=1")
    others = [repeat(first, "typed", "eval.every=0")]
    config = first.path / "config.yaml"
    config.write_text((saved := config.read_text()).replace("lr: 0.05", "lr: 0.0"))
    others.append(repeat(first, "edited"))
    config.write_text(saved)
    arrays["x"][0] += 1
    np.savez(data.split()[1].partition("=")[2], **arrays)
    others.append(repeat(first, "changed"))
    assert len({secret_of(each) for each in (first, *others)}) == 4
    assert "the noise is not that of" in others[-1].log


def test_without_its_secret_a_run_is_scored_and_repeated_anew_but_not_resumed(run, npz):
    first = run(npz(**clients_of([5, 5])), GAUSSIAN, "rounds=1 data.test_fraction=0.2")
    (first.path / SECRET).unlink()
    assert main(["eval", str(first.path)]) == 0
    assert repeat(first, "anew").model_bytes != first.model_bytes
    before = contents(first.path)
    with pytest.raises(ConfigError, match=r"privacy\.secret is missing"):
        run("resume=true rounds=2", folder=first.path)
    assert contents(first.path) == before


def test_a_stored_run_keeps_its_seeded_noise_until_it_is_repeated_with_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/61ec109", tmp_path / "stored"))
    assert configure(["repeat", "privacy"])["job"].data.public
    assert not configure(["repeat", "privacy", "local.lr=1"])["job"].data.public


@pytest.fixture
def rare(npz):
    """Four clients, and a class that a fifth of the samples have."""
    arrays = clients_of([20] * 4)
    return npz(**arrays | {"y": (np.arange(80) % 5 == 0) * 1})


@both
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task.class_weights=balanced", "would count the clients' labels"),
        ("early_stop.metric=val/loss data.val_fraction=0.2", "would choose the model by the clients' data"),
        ("early_stop.metric=train/loss", "would choose the model by the clients' data"),
    ],
)
def test_what_reads_the_clients_data_needs_public_data(rare, privacy, overrides, message):
    with pytest.raises(ConfigError, match=f"{message}.*data.public=true"):
        prepare(config_of(f"{rare} {privacy} {overrides}"))
    assert not prepare(config_of(f"{rare} {privacy} {overrides} data.public=true")).notes.warnings


def test_attackers_may_not_look_at_updates_that_have_no_noise(rare):
    with pytest.raises(ConfigError, match="see the honest clients' updates"):
        prepare(config_of(f"{rare} {GAUSSIAN} attack=ipm"))
    assert prepare(config_of(f"{rare} privacy=dp_sgd attack=ipm")).population.attackers.size == 1


def test_early_stopping_may_read_samples_that_are_no_clients(npz):
    arrays, val = clients_of([4, 4]), clients_of([3], seed=1)
    overrides = f"{GAUSSIAN} early_stop.metric=val/loss"
    assert "val" in prepare(config_of(f"{npz(**arrays, x_val=val['x'], y_val=val['y'])} {overrides}")).data.held_out
    with pytest.raises(ConfigError, match="would choose the model"):
        prepare(config_of(f"{npz(**arrays, **{f'{key}_val': own for key, own in val.items()})} {overrides}"))


def test_balanced_weights_are_those_of_the_servers_samples(run, rare):
    overrides = f"{rare} {GAUSSIAN} task.class_weights=balanced data.server_fraction=0.1 rounds=1"
    assert "warning" not in run(overrides).log
    job = prepare(config_of(overrides))
    servers, clients = (np.bincount(job.data.y[rows], minlength=2) for rows in (job.data.server_rows, job.data.rows))
    assert servers[0] * clients[1] != servers[1] * clients[0]
    assert job.config.task.weights.tolist() == pytest.approx(8 / (2 * servers))


def weighted(output, y, reduction="mean"):
    return F.cross_entropy(output, y, torch.tensor([1.0, 4]), reduction=reduction)


def pairwise(output, y):
    score = output[:, 1] - output[:, 0]
    return F.softplus(score[y == 0] - score[y == 1, None]).sum() / len(y) ** 2


def slightly_pairwise(output, y):
    return F.cross_entropy(output, y) + 0.001 * (output[:, None] - output).square().mean()


def weighted_each(output, y):
    return weighted(output, y, "none")


def weighted_sum(output, y):
    return weighted(output, y, "sum")


class Centred(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 2)

    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.parametrize(
    "mixes",
    ["task.loss={}.weighted", "task.loss={}.pairwise", "task.loss={}.slightly_pairwise", "model._target_={}.Centred"],
)
def test_dp_sgd_refuses_what_mixes_samples(rare, mixes):
    with pytest.raises(ConfigError, match="mixes the samples of a batch"):
        prepare(config_of(f"{rare} privacy=dp_sgd {'model=custom' * ('model' in mixes)} {mixes.format(__name__)}"))


def test_dp_sgd_takes_a_loss_for_each_sample_or_their_sum(run, rare):
    common = rare, "rounds=1 privacy=dp_sgd data.public=true privacy.clip=10"
    expected = run(*common, "task.class_weights=[1,4]").weights
    for loss in ("weighted_each", "weighted_sum"):
        torch.testing.assert_close(run(*common, f"task.loss={__name__}.{loss}").weights, expected)
