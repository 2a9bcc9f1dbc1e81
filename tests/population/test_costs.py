"""What the clock and the bytes count, against multiplications and sizes worked out by hand."""

import nets
import numpy as np
import pytest
import torch
from conftest import after, clients_of, custom, engines
from torch import nn

import simulator
from simulator import Algorithm, FedAvg, Update
from simulator.engine.counting.cut import crossing
from simulator.models.modes import held_layers, hold_modes

# Of nets.Plain, 6 -> 8 -> 3, for one sample. The first layer's input needs no gradient, and a pass counts one more.
A, B = 6 * 8, 8 * 3
FORWARD, STEP = A + B, 2 * A + 3 * B + 1
ARITHMETIC = "system.speed=1 system.bandwidth=1e30 local.batch_size=4"
SENDING_THEIR_OWN_WAY = (
    "moon",
    "fedbuff",
    "gossip",
    "hierarchical algorithm.edges=2",
    "ifca",
    "splitfed algorithm.cut=a",
)


@pytest.fixture
def ten(npz):
    """The slower of two clients has ten samples."""
    return f"{npz(**clients_of([10, 7]))} {ARITHMETIC}"


@pytest.fixture
def train(ten, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda overrides, **objects: simulator.run(f"device=cpu {ten} {overrides}", **objects)


@engines
@pytest.mark.parametrize(
    ("algorithm", "units"),
    [
        ("fedavg", 1),
        ("fedsam", 2),
        ("per_fedavg", 2),
        ("pfedme", 5),
        ("ditto algorithm.personal_epochs=2", 3),
        ("fedlc", 1),
        ("moon", 1 + 2 * FORWARD / STEP),
        ("qfedavg", 1 + FORWARD / STEP),
        ("ifca algorithm.clusters=3", 1 + 3 * FORWARD / STEP),
        ("fedrep algorithm.head_epochs=2", (2 * (FORWARD + B + 1) + (FORWARD + B + A + 1)) / STEP),
        ("heterofl algorithm.widths=[0.25]", (2 * A / 4 + 3 * B / 4 + 1) / STEP),
        ("splitfed algorithm.cut=a", 2 * A / (STEP - 1)),
        ("fedavg selection=power_of_choice", 1 + FORWARD / STEP),
    ],
)
def test_the_clock_counts_a_methods_arithmetic(ten, engine, algorithm, units):
    fed, _ = after(1, f"{ten} {custom('Plain')} {engine} algorithm={algorithm}")
    assert fed.metrics["clock/seconds"] == pytest.approx(10 * units)


def test_a_cluster_runs_its_sub_models_at_once(npz):
    # Each of two sub-models is 6 -> 6 -> 3, and its stem is the first layer.
    fed, _ = after(1, f"{npz(**clients_of([10, 7]))} {ARITHMETIC} model.hidden=[8] algorithm=feddct algorithm.split=2")
    stem, rest = 2 * 36, 3 * 18
    assert fed.metrics["clock/seconds"] == pytest.approx(17 * (2 * stem + rest) / (2 * (stem + rest)))


class Ramping(FedAvg):
    """It takes as many gradients in a step as the round's number, and has no Workload of its own."""

    def update(self, pack, model):
        def hook(step, count=pack.info.number):
            return [step.gradient() for _ in range(count)][-1]

        return pack.update(model, gradient=hook)


@engines
def test_a_users_hook_costs_what_it_does_in_each_round(train, engine):
    metrics = train(f"rounds=3 {engine}", model=nets.Plain(), algorithm=Ramping()).metrics
    assert [row["clock/seconds"] for row in metrics] == pytest.approx([10, 30, 60])


def test_a_deadline_is_judged_by_what_a_users_hook_costs(run, ten):
    # Clients of 10 and 7 samples, in steps of 4. In round 2 both fit 8 or less, in round 3 one step, and then none.
    common = ten, custom("Plain"), "algorithm=custom algorithm._target_=test_costs.Ramping system.deadline=15"
    whole, part = run(*common, "rounds=4"), run(*common, "rounds=2 schedule.rounds=4", nprocs=2)
    assert [row["clock/seconds"] for row in whole.metrics] == pytest.approx([10, 10 + 14, 24 + 12, 36 + 15])
    assert [row["train/clients"] for row in whole.metrics] == [2, 2, 2, 0]
    assert whole.summary["bytes/down"] == 4 * 2 * 4 * (A + 8 + B + 3)
    assert whole.log.count("each round is rehearsed") == 1
    assert run("resume=true rounds=4", folder=part.path).outcome == whole.outcome


def test_a_client_that_is_faster_than_foreseen_is_in_time(ten):
    # FedAvg's steps would fit neither client. Without the head's gradient they cost less.
    seconds = 7 * (FORWARD + B + A + 1) / STEP
    common = f"{ten} {custom('Plain')} algorithm=fedbabu system.partial_work=drop system.deadline={seconds * 1.01}"
    assert after(1, common)[0].metrics["train/clients"] == 1


def test_counting_changes_nothing_that_a_loss_keeps(train):
    seen, calls = torch.zeros(()), []

    class Keeping(FedAvg):
        def update(self, pack, model):
            def loss(module, batch):
                seen.add_(len(batch.y))
                calls.append(len(batch.y))
                return batch.loss(module(batch.x))

            return pack.update(model, loss=loss)

    train("rounds=1 engine=serial", model=nets.Plain(), algorithm=Keeping())
    assert seen.item() == sum(calls) == 17


@pytest.mark.parametrize(("deadline", "clients", "seconds"), [(12.1, 2, 12), (11.9, 1, 11.9)])
def test_dp_sgd_meets_a_deadline_by_the_clock_that_it_runs_on(run, ten, deadline, clients, seconds):
    result = run(ten, f"privacy=dp_sgd data.public=true rounds=4 system.partial_work=drop system.deadline={deadline}")
    assert [row["train/clients"] for row in result.metrics] == [clients] * 4
    assert np.diff([0, *(row["clock/seconds"] for row in result.metrics)]) == pytest.approx([seconds] * 4)


class Controlled(Algorithm):
    """Its clients start from weights of their own making, and may get a tensor of 100 bytes too."""

    def __init__(self, declares):
        self.declares = declares

    def round(self, fed, state):
        def work(pack):
            if self.declares:
                pack.receive([state["model"], torch.zeros(25)])
            return {"update": Update(pack.update({name: 1 * w for name, w in pack.expand(state["model"]).items()}))}

        cohort = fed.sample()
        return fed.step(state, fed.exchange(cohort, work)["update"]) if len(cohort) else state


@pytest.mark.parametrize("overrides", ["", "system.deadline=0.1", "system.client_dropout=1"])
@pytest.mark.parametrize("declares", [False, True])
def test_a_users_download_counts_whether_or_not_anyone_reports(train, overrides, declares):
    summary = train(f"rounds=1 {overrides}", model=nets.Plain(), algorithm=Controlled(declares)).summary
    assert summary["bytes/down"] == 2 * (4 * (A + 8 + B + 3) + 100 * declares)


def test_scaffolds_control_counts_where_nobody_meets_the_deadline(ten):
    fed, _ = after(1, f"{ten} {custom('Plain')} algorithm=scaffold system.deadline=0.1")
    assert (fed.metrics["train/clients"], fed.metrics["bytes/down"]) == (0, 2 * 2 * 4 * (A + 8 + B + 3))


class WithTable(nets.Plain):
    """Its large buffer never changes, and the small one only once a client has taken `after` steps in all."""

    def __init__(self, after=10**6):
        super().__init__()
        self.after = after
        self.register_buffer("table", torch.linspace(0, 1, 800).view(100, 8))
        self.register_buffer("late", torch.zeros(5))
        self.register_buffer("steps", torch.zeros(()))

    def between(self, h):
        if self.training:
            self.steps += 1
            self.late += self.steps > self.after
        return torch.tanh(h + self.table.mean(0))


@pytest.mark.parametrize(
    "overrides",
    ["", "compression=topk", "system.client_dropout=1", *(f"algorithm={each}" for each in SENDING_THEIR_OWN_WAY)],
)
def test_a_constant_buffer_is_never_sent(ten, overrides):
    def bytes_of(model):
        metrics = after(2, f"{ten} model=custom model._target_={model} {overrides}")[0].metrics
        return metrics["bytes/up"], metrics["bytes/down"]

    assert bytes_of("test_costs.Constant") == bytes_of("nets.Plain")


class Constant(nets.Plain):
    def __init__(self):
        super().__init__()
        self.a.register_buffer("table", torch.linspace(0, 1, 800).view(100, 8))

    def between(self, h):
        return torch.tanh(h + self.a.table.mean(0))


def test_a_buffer_is_sent_from_the_round_in_which_it_first_changes(run, ten):
    common = ten, "model=custom model._target_=test_costs.WithTable +model.after=4 local.steps=3 schedule.rounds=3"
    whole, part = run(*common, "rounds=3"), run(*common, "rounds=2", nprocs=2)
    sent = 2 * 4 * (A + 8 + B + 3 + 1 + np.array([0, 5, 5]))
    for way in ("up", "down"):
        assert [row[f"bytes/{way}"] for row in whole.metrics] == sent.cumsum().tolist()
    assert run("resume=true rounds=3", folder=part.path).outcome == whole.outcome


def backbone():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


@engines
def test_a_frozen_backbone_in_evaluation_mode_stays_so(train, engine):
    model = nn.Sequential(backbone().requires_grad_(False).eval(), nn.Linear(8, 3))
    result = train(f"rounds=2 {engine}", model=model)
    torch.testing.assert_close(result.model[0].state_dict(), model[0].state_dict(), atol=0, rtol=0)
    assert result.summary["bytes/up"] == result.summary["bytes/down"] == 2 * 2 * 4 * (B + 3)
    assert result.model.train()[0].training


@pytest.mark.parametrize(
    ("change", "held"),
    [
        (lambda net: None, []),
        (lambda net: net.eval(), []),
        (lambda net: net[0].eval(), []),  # As from_pretrained leaves a backbone that is to be trained.
        (lambda net: net[0].requires_grad_(False), []),
        (lambda net: net[0].requires_grad_(False).eval(), ["0"]),
        (lambda net: net.eval()[0].requires_grad_(False), ["0"]),
        (lambda net: net[0][1].eval(), ["0.1"]),
        (lambda net: net[0][2].eval(), ["0.2"]),
        (lambda net: net.eval()[0][1].requires_grad_(False), ["0.1"]),
    ],
)
def test_which_layers_stay_in_evaluation_mode(change, held):
    change(net := nn.Sequential(backbone(), nn.Linear(8, 3)))
    assert held_layers(hold_modes(net).train()) == held
    in_evaluation = [name for name, layer in net.named_modules() if not layer.training]
    assert in_evaluation == (["0", "0.0", "0.1", "0.2"] if held == ["0"] else held)


class Skipping(nn.Module):
    """Past b go its output, two of a's features and the input. Of `bent`, only the shape is used."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 8), nn.Linear(8, 4), nn.Linear(4 + 2 + 6, 3)

    def forward(self, x):
        first = self.a(x)
        bent = first.tanh()
        second = self.b(bent).relu_()
        return (
            self.c(torch.cat([second, first[:, :2], x], 1))
            + second.sum(1, keepdim=True)
            + torch.zeros_like(bent)[:, :3]
        )


def test_every_tensor_that_crosses_a_cut_counts_once():
    lower, upper = 2 * 48 + 3 * 32, 3 * 36
    assert crossing(Skipping(), torch.randn(3, 6), "b") == (12, 4 * 12, 4 * 6, pytest.approx(lower / (lower + upper)))


def test_splitfed_counts_a_u_nets_skip_connections():
    overrides = "+experiment=segmentation data.pictures=40 partition.clients=2 clients_per_round=2 algorithm=splitfed"
    metrics = after(1, f"{overrides} algorithm.cut=down.1 engine=serial")[0].metrics
    assert (metrics["bytes/up"], metrics["bytes/down"]) == (1_198_832, 1_180_448)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(2, 3), nn.Embedding(4, 3)

    def forward(self, x):
        return self.user(x[:, 0]) * self.item(x[:, 1])


def test_an_embedding_can_be_the_personal_part(run, npz):
    rows = np.arange(12)
    data = npz(x=np.stack([rows % 2, rows % 4], 1), y=rows % 3, client=rows % 2)
    result = run(
        data, "model=custom model._target_=test_costs.Recommender algorithm=fedper algorithm.head=user rounds=1"
    )
    assert result.summary["bytes/up"] == 2 * 4 * 12
    assert not torch.equal(*(own["user.weight"] for own in result.personal.values()))
