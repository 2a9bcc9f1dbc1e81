"""The manual's table of what combines, and what must hold for every component."""

import itertools
import re
from pathlib import Path

import own_components
import pytest
import safetensors.torch
import torch
from conftest import clients_of, config_of, rounds_of, some

from simulator.config.config import GROUPS
from simulator.errors import ConfigError
from simulator.job.prepare import prepare

# Each is strong enough to show in the first round.
COMPONENTS = {
    "server": "server=adam",
    "robust": "aggregator=median",
    "privacy": "privacy=gaussian privacy.noise_multiplier=1.5",
    "compression": "compression=topk",
    "false updates": "attack=sign_flip attack.fraction=0.4",
    "false labels": "attack=label_flip attack.fraction=0.4",
    "absence": "system.availability=0.7 system.client_dropout=0.2",
    "deadline": "system.deadline=1.2",
    "over-selection": "system.over_selection=0.3",
    "selection": "selection=power_of_choice",
    "DP-SGD": "privacy=dp_sgd",
}


def table():
    page = (Path(__file__).parents[2] / "docs/components.md").read_text().partition("## What combines")[2]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", page, re.M))
    assert header[1:] == list(COMPONENTS)
    return {
        name: dict(zip(COMPONENTS, row[1:], strict=True))
        for row in rows
        for name in row[0].replace("`", "").split(", ")
    }


def first_round(overrides):
    """Its training loss, and the server's model after it or, if that is never trained, the clients' own."""
    fed, _, state = next(itertools.islice(rounds_of(overrides), 1, None))
    assert fed.metrics["train/loss"] is not None
    if "algorithm=local" in overrides:
        return fed.metrics["train/loss"], sorted(fed.clients.changed_since(0))
    return fed.metrics["train/loss"], safetensors.torch.save({name: w.clone() for name, w in state["model"].items()})


@pytest.mark.parametrize("name", [*(name for name in GROUPS["algorithm"] if name != "custom"), *COMPONENTS])
def test_every_pair_takes_effect_is_idle_or_is_refused_as_the_manual_says(npz, name):
    first = f"{npz(**clients_of([4] * 18, (1, 8, 8), 10))} engine=serial clients_per_round=12 system.speed=4 "
    first += "system.speed_spread=1 " + (COMPONENTS.get(name) or some(name).replace("server.momentum=0.5", ""))
    # In a first step B is 0, so that A has no gradient.
    first = first.replace("algorithm.ranks=[1,2]", "") + " local.batch_size=2" * (name == "fedsa_lora")
    alone = first_round(first)
    for other, cell in table()[name].items():
        pair = f"{first} {COMPONENTS[other]}"
        if name == other or {name, other} in ({"false updates", "false labels"}, {"privacy", "DP-SGD"}):
            assert cell == "", "they are choices of one group"
        elif cell == "no":
            with pytest.raises(
                ConfigError, match=r"can't be combined with (\S+, (which|since)|a model with BatchNorm)"
            ):
                next(rounds_of(pair))
        elif cell == "timed":
            with pytest.raises(ConfigError, match=r"needs system\.deadline"):
                next(rounds_of(pair))
            assert first_round(f"{pair} {COMPONENTS['deadline']}") != first_round(
                f"{first} {COMPONENTS['deadline']}"
            ), other
        elif cell == "idle":
            key, notes = COMPONENTS[other].split()[-1].partition("=")[0], prepare(config_of(f"device=cpu {pair}")).notes
            assert any(key in line for line in notes.warnings), other
            assert first_round(pair) == alone, other
        else:
            assert cell == "yes"
            assert first_round(pair) != alone, other


MIXES = [
    "algorithm=fedprox aggregator=multi_krum server=adam attack=sign_flip model.hidden=[700]",
    "aggregator=median compression=topk server=yogi attack=label_flip model.hidden=[700] system.client_dropout=0.7",
    "algorithm=ditto privacy=gaussian privacy.noise_multiplier=1.5 privacy.clip=0.05 compression=topk "
    "system.stragglers=0.3 clients_per_round=2",
    "algorithm=scaffold server=adagrad compression=qsgd system.availability=0.5 system.period=1 system.deadline=1 "
    "system.over_selection=0.5",
    "algorithm=fedbuff aggregator=trimmed_mean compression=topk attack=scale system.availability=0.5 system.period=1 "
    "system.client_dropout=0.2",
    "aggregator=geometric_median aggregator.iterations=2 aggregator.mixing=2 aggregator.bucketing=2 attack=alie "
    "attack.z=1 compression=topk compression.fraction=1 model.hidden=[300]",
    "aggregator=centered_clipping aggregator.radius=0.05 aggregator.iterations=1 attack=backdoor attack.scale=2 "
    "attack.rounds=[1,2,5] data.augment=mixup",
    "algorithm=fedper aggregator=bulyan attack=min_max",
    "aggregator=fltrust data.server_fraction=0.05 attack=min_max attack.direction=sign model.hidden=[300]",
    "privacy=gaussian privacy.noise_multiplier=0.1 privacy.quantile=0.5 privacy.clip=0.1 attack=ipm",
    f"{own_components.ALL} +server.noise=0.001 +compression.first=0 model.hidden=[300] partition=custom "
    "partition._target_=own_components.InTurn",
]
COMMON = "partition=dirichlet partition.clients=30 clients_per_round=10 system.speed_spread=1 eval.every=0 pack_size=3"


@pytest.mark.parametrize("mix", MIXES)
def test_components_give_the_same_bits_on_any_ranks_and_after_a_resume(run, mix):
    common = COMMON, mix, "eval.every=3 schedule.rounds=6"
    whole, part = run(*common, "rounds=6"), run(*common, "rounds=3", nprocs=2)
    assert run("resume=true rounds=6", nprocs=3, folder=part.path).outcome == whole.outcome


@pytest.mark.parametrize("mix", MIXES)
def test_components_agree_in_both_engines(run, mix):
    stacked, serial = (run(COMMON, mix, f"rounds=2 engine={engine}").weights for engine in ("stacked", "serial"))
    torch.testing.assert_close(stacked, serial, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["scaffold", "clock", "compression", "privacy"])
def test_the_presets_learn(run, preset):
    assert run(f"+experiment={preset} rounds=30 eval.every=0").summary["test/accuracy"] > 0.6
