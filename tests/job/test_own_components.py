"""Parts that users write: their results, their state, what they are told when they go wrong, and the manual's."""

import ast
import inspect
import itertools
import re
from pathlib import Path

import numpy as np
import own_components
import pytest
import torch
from conftest import SLOPE, Run, clients_of, config_of, position, slopes

import simulator
from simulator import Aggregator, Attack, Compression, ConfigError, Partition, RunError, Selection, ServerOptimizer
from simulator.components.attacks.attack import AttackSetup
from simulator.components.senders import Attackers, Compressors
from simulator.components.updates import Updates
from simulator.custom import Context
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.runtime.group import Group

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("your-components", "component-api"))
BASES = {
    "aggregator": Aggregator,
    "attack": Attack,
    "compression": Compression,
    "server": ServerOptimizer,
    "partition": Partition,
    "selection": Selection,
}
OBJECTS = {"updates": [Updates], "context": [Context], "setup": [AttackSetup], "senders": [Attackers, Compressors]}
SENT = np.array([[1, 0], [2, 4], [6, -1], [3, 1]])


def part(group, **members):
    return {group: type("Mine", (BASES[group],), members)()}


@pytest.fixture
def train(npz, tmp_path):
    """Each of four clients sends its row of SENT in every round."""
    data, numbers = slopes(npz, -SENT, range(4)), itertools.count()

    def train(overrides="", **parts):
        where = f"device=cpu run_dir={tmp_path}/own{next(numbers)}"
        overrides += " attack=custom attack.fraction=0.25" * ("attack" in parts)
        source = data.replace("partition=natural", "partition.clients=4") if "partition" in parts else data
        return Run(simulator.run(f"{source} {SLOPE} rounds=1 {where} {overrides}", **parts).run_dir)

    return train


def test_a_rule_gets_the_updates_in_the_cohorts_order_and_may_follow_mixing(train):
    def combine(self, updates, context):
        assert [each.tolist() for each in (updates.clients, updates.sizes, updates.steps)] == [
            [0, 1, 2, 3], [1] * 4, [2] * 4,
        ]  # fmt: skip
        assert updates.shapes == {"a": (1,), "b": (1,)}
        return updates.matrix()[2]

    rule = part("aggregator", combine=combine)
    assert position(train("local.epochs=2 pack_size=3", **rule)) == [12, -2]
    assert position(train("local.epochs=2 aggregator.mixing=2", **rule)) == [6 + 3, -1 + 1]


def test_forged_updates_are_compressed_and_counted_like_the_others(train):
    def forge(self, honest, own, context):
        assert honest.matrix().tolist() == SENT[honest.clients].tolist()
        assert own.matrix().tolist() == (2 * SENT[own.clients]).tolist()
        return torch.tensor([50.0, -80])

    attack = part("attack", forge=forge, alter=lambda self, updates, senders: 2 * updates)
    result = train("compression=topk compression.fraction=0.5 pack_size=3", **attack)
    false = np.loadtxt(result.path / "clients.csv", delimiter=",", skiprows=1)[:, -1] == 1
    largest = np.array([[1, 0], [0, 4], [6, 0], [3, 0]])
    assert position(result) == ((largest[~false].sum(0) + np.array([0, -80])) / 4).tolist()
    honest = train("compression=topk compression.fraction=0.5").summary
    assert [result.summary[key] for key in ("bytes/up", "clock/seconds")] == [4 * 5, honest["clock/seconds"]]


def test_a_compression_keeps_each_clients_state_and_its_bytes_are_counted(train):
    # Above 3, the clients send (0, 4) and (6, 0). Above 1.5 and with what was left: (2, 0), (4, 4), (6, -2), (6, 2).
    result = train("rounds=2", compression=own_components.Threshold(3.0))
    assert position(result) == [(6 + 18) / 4, (4 + 4) / 4]
    assert [row["bytes/up"] for row in result.metrics] == [6 * 2, 6 * (2 + 7)]
    fixed = part("compression", compress=lambda self, u, senders: u, size=lambda self, numbers: numbers + 0.25)
    assert train(**fixed).summary["bytes/up"] == 4 * 3


def test_a_server_optimiser_may_work_in_place(train):
    # The mean is (3, 1). The second step is 1.5 times that, less a quarter of the weights.
    assert position(train("rounds=2", server=own_components.Heavy(0.5, 0.25))) == [3 * 2.25, 2.25]


def test_a_partition_divides_the_samples_and_follows_its_own_seed(run, npz):
    data = npz(**{key: value for key, value in clients_of([12]).items() if key != "client"})
    common = data, "rounds=0 partition=custom partition._target_=own_components.InTurn partition.clients=5"
    job = prepare(config_of(" ".join(common)))
    by_feature = np.argsort(job.data.x[:, 0])
    held = np.split(job.data.rows, job.data.offsets[1:-1])
    assert sorted(rows.tolist() for rows in held) == sorted(sorted(by_feature[k::5].tolist()) for k in range(5))
    hashes = [run(*common, more).summary["split_hash"] for more in ("", "seed=3 partition.seed=0", "seed=3")]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_round_that_is_cut_short_leaves_every_state_as_it_was(npz):
    overrides = f"{npz(**clients_of([4] * 5))} device=cpu {own_components.ALL}"
    whole, cut = (Runner(prepare(config_of(overrides)), Group()) for _ in range(2))
    for runner, number in itertools.product((whole, cut), (1, 2)):
        with runner.round(number):
            pass
    with pytest.raises(KeyboardInterrupt), cut.round(3):
        raise KeyboardInterrupt
    assert whole.fed.components.states.keys() == {"aggregator", "attack"}
    for each in (whole, cut):
        each.fed.components.states["aggregator"]["seen"] = list(
            each.fed.components.states["aggregator"]["seen"].items()
        )
    torch.testing.assert_close(*([each.state, each.fed.components.states] for each in (cut, whole)), atol=0, rtol=0)


def test_objects_give_what_their_names_do_also_on_two_ranks(run, npz, tmp_path):
    common = f"{npz(**clients_of([4] * 5))} device=cpu rounds=2 pack_size=2"
    named = run(common, own_components.ALL, nprocs=2)
    classes = {
        "aggregator": own_components.Remembering,
        "attack": own_components.Everything(),
        "server": own_components.Heavy(),
    }
    result = simulator.run(
        f"{common} attack.fraction=0.4 run_dir={tmp_path}/live", compression=own_components.Threshold(), **classes
    )
    assert Run(result.run_dir).outcome == named.outcome
    assert len(named.summary["code"]) == 4


def returning(value):
    return lambda self, *given: value(*given) if callable(value) else value


NAN = float("nan")
WRONG = [
    ("aggregator", {}, "needs a method combine"),
    ("aggregator", {"combine": None}, r"combine must return a tensor of floats of shape \[2\], not None"),
    ("aggregator", {"combine": lambda updates, _: updates.matrix()}, r"not float32 of shape \[4, 2\]"),
    ("aggregator", {"combine": torch.tensor([1, 2])}, "not int64"),
    ("aggregator", {"combine": np.array([1, 1e300])}, "combine returned values that are not finite"),
    ("aggregator", {"combine": lambda u, _: u.by_coordinate(lambda b: b.median(0))}, "each column, not a median"),
    ("aggregator", {"combine": lambda u, _: u.weighted_sum([1, 2])}, r"weighted_sum: needs numbers of shape \[4\]"),
    ("aggregator", {"combine": lambda u, _: u[0]}, "takes a slice, a mask or a list"),
    ("aggregator", {"combine": lambda u, _: u[[]].mean()}, "picks none"),
    ("aggregator", {"combine": lambda u, _: u.server_update(1)}, "data.server_fraction"),
    ("attack", {}, "needs a method poison, alter or forge"),
    ("attack", {"forge": torch.zeros(3)}, r"forge must return a tensor of floats of shape \[2\] or \[1, 2\]"),
    ("attack", {"forge": torch.full((2,), NAN)}, "forge returned values that are not finite"),
    ("attack", {"alter": lambda updates, _: updates[0]}, r"alter must return a tensor of floats of shape \[1, 2\]"),
    ("attack", {"alter": lambda updates, _: updates.mul_(NAN)}, "alter returned values that are not finite"),
    ("attack", {"poison": lambda x, y, _: x}, "poison must return two tensors"),
    ("attack", {"poison": lambda x, y, _: (x, y.float())}, r"must return y as int64 of shape \[4\], not float32"),
    ("attack", {"poison": lambda x, y, _: (x, y + 7)}, "poison gave class 7"),
    ("attack", {"poison": lambda x, y, _: (x * NAN, y)}, "poison returned values that are not finite"),
    ("compression", {"compress": lambda updates, _: updates}, "needs a method size"),
    ("compression", {"compress": lambda u, _: u, "size": -1}, "size must return bytes of at least 0, not -1"),
    ("compression", {"compress": lambda u, _: (u, 5)}, r"bytes of at least 0, of shape \[4\], not 5"),
    ("compression", {"compress": lambda u, _: u * NAN, "size": 1}, "compress returned values that are not finite"),
    ("server", {"step": lambda update, *_: update}, "step must return two dictionaries"),
    ("server", {"step": ({}, {})}, "a change for each name in the update: 'a'"),
    ("server", {"step": (dict.fromkeys("ab", torch.tensor([NAN])), {})}, "step returned values that are not finite"),
    ("server", {"step": ({}, {}), "init": []}, "init must return a dictionary, not a list"),
    ("partition", {"assign": [[0, 1], [2, 3]]}, "a client's number for each of the 4 samples, not a list"),
    ("partition", {"assign": np.zeros(4)}, "not float64"),
    ("partition", {"assign": [0, 1, 2, 4]}, "gave a sample to client 4"),
]


@pytest.mark.parametrize(("group", "methods", "message"), WRONG)
def test_a_part_that_goes_wrong_is_told_how_in_one_line(train, group, methods, message):
    with pytest.raises(RunError, match=message) as failure:
        train("engine=serial pack_size=4", **part(group, **{name: returning(v) for name, v in methods.items()}))
    assert "\n" not in str(failure.value)
    assert isinstance(failure.value, ConfigError) or "not finite" in message


def test_an_object_of_another_class_is_refused(train):
    with pytest.raises(ConfigError, match=r"gave a Heavy, not a simulator\.Aggregator"):
        train(aggregator=own_components.Heavy())


def test_state_in_an_attribute_is_warned_of_and_a_cache_is_not(train):
    def combine(self, updates, context):
        self.cache = getattr(self, "cache", None) or [updates.width]
        self.total = getattr(self, "total", 0) + updates.mean()
        return self.total

    result = train("rounds=5", **(objects := part("aggregator", combine=combine)))
    assert re.findall("aggregator's attribute (.*) changes", result.log) == ["total"]
    with pytest.raises(ConfigError, match="the aggregator's attribute total changed from round to round"):
        simulator.run(f"run_dir={result.path} resume=true rounds=6", **objects)


class Remembering(simulator.FedAvg):
    """It keeps its clients' state where no checkpoint and no other rank has it."""

    def __init__(self):
        self.visits = {}

    def update(self, pack, model):
        self.visits |= {int(client): self.visits.get(int(client), 0) + 1 for client in pack.clients}
        return super().update(pack, model)


def test_an_algorithms_state_in_an_attribute_may_not_differ_between_ranks(run):
    common = "algorithm=custom algorithm._target_=test_own_components.Remembering rounds=3 clients_per_round=4"
    with pytest.raises(ConfigError, match=r"the algorithm's attribute visits .* differs between ranks"):
        run(common, "pack_size=2", nprocs=2)
    alone = run(common, "pack_size=2")
    assert run(common, "pack_size=2 accept_changes=true", nprocs=2).outcome == alone.outcome
    with pytest.raises(ConfigError, match="the algorithm's attribute visits changed from round to round"):
        run("resume=true rounds=4", folder=alone.path)


class Unseeded(Aggregator):
    def combine(self, updates, context):
        return np.random.default_rng().random(updates.width)


def test_ranks_that_disagree_end_the_run(run, npz):
    with pytest.raises(RunError, match="the aggregator gave the ranks different results"):
        run(npz(**clients_of([2] * 3)), f"aggregator=custom aggregator._target_={__name__}.Unseeded", nprocs=2)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_the_example_defence_bounds_the_norms_by_a_running_median(npz, run, examples):
    data = slopes(npz, [[-1, 0], [0, -2], [-30, -40], [0, 0], [-3, 0]], range(5))
    result = run(data, SLOPE, "rounds=2 aggregator=custom aggregator._target_=norm_bounding.NormBounding")
    assert position(result) == pytest.approx([2 * (1 + 1.2 + 2) / 5, 2 * (2 + 1.6) / 5])
    assert result.summary["train/bound"] == 2
    assert (ROOT / "examples/norm_bounding.py").read_text() in PAGE


def test_the_example_attack_copies_the_most_unusual_client(train, examples):
    from mimic import Mimic

    result = train(attack=Mimic())
    honest = SENT[np.loadtxt(result.path / "clients.csv", delimiter=",", skiprows=1)[:, -1] == 0]
    unusual = honest[np.linalg.norm(honest - honest.mean(0), axis=1).argmax()]
    assert position(result) == ((honest.sum(0) + unusual) / 4).tolist()
    for name in ("mimic", "norm_bounding"):
        assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 30


def test_the_manuals_classes_run_together(run, few_digits, tmp_path):
    found = {"torch": torch, "np": np} | {base.__name__: base for base in BASES.values()}
    exec("\n".join(re.findall(r"```python\n(class .*?)```", PAGE, re.S)), found)
    names = {"attack": "Noise", "compression": "Signs", "server": "SignMomentum", "partition": "ByBrightness"}
    overrides = f"device=cpu rounds=2 partition.clients=5 model=linear run_dir={tmp_path}/all"
    summary = simulator.run(overrides, **{group: found[name]() for group, name in names.items()}).summary
    assert summary["bytes/up"] == 2 * 5 * (4 + 82)
    assert 0 <= summary["test/attack_success"] <= 1


def public(kind):
    assigned = re.findall(r"self\.(\w+)", " ".join(re.findall(r"(.*) = ", inspect.getsource(kind))))
    return {name for name in (*dir(kind), *getattr(kind, "__dataclass_fields__", ()), *assigned) if name[0] != "_"}


def test_the_manual_lists_every_public_call():
    calls = {f"{name}.{call}" for name, kinds in OBJECTS.items() for kind in kinds for call in public(kind)}
    calls |= {call for base in BASES.values() for call in public(base)}
    cells = " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.M))
    assert calls == {re.sub(r"(state)\..et", r"\1", call) for call in re.findall(r"`([\w.]+)[(`]", cells)} - {"len"}


NEW = "rules/bulyan rules/centered_clipping rules/fltrust rules/geometric_median "
NEW += "attacks/alie attacks/backdoor attacks/ipm attacks/min_max attacks/mimic"


@pytest.mark.parametrize("name", NEW.split())
def test_the_built_in_methods_use_only_what_a_users_class_has(name):
    """Besides the types of their arguments, they import their group's config keys and the check for those."""
    tree = ast.parse((ROOT / f"simulator/components/{name}.py").read_text())
    nodes, allowed = list(ast.walk(tree)), {kind.__name__ for kinds in OBJECTS.values() for kind in kinds}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("simulator")]
    for_keys = {each.name for node in imports if node.module == "simulator.choices" for each in node.names}
    allowed |= for_keys | {"Robust", "ActiveAttack", "require"}
    assert {each.name for node in imports for each in node.names} <= allowed
    assert all("simulator" not in each.name for node in nodes if isinstance(node, ast.Import) for each in node.names)
    known = {name: set().union(*map(public, kinds)) for name, kinds in OBJECTS.items()}
    known |= dict.fromkeys(("honest", "own"), known["updates"])
    known["self"] = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign)} | {"fraction"}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        assert node.attr[0] != "_" or node.attr == "__post_init__"
        assert node.attr in known.get(getattr(node.value, "id", None), {node.attr}), ast.unparse(node)
    methods = {
        each.name for node in nodes if isinstance(node, ast.ClassDef) for each in node.body if hasattr(each, "name")
    }
    assert methods <= public(Aggregator) | public(Attack) | {"__post_init__", "without_effect"}
