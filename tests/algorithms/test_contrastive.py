"""SimCLR, SimSiam, FedGC and the linear probe."""

import copy
import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, contents, custom, rounds_of
from hypothesis import given, strategies as st

from simulator.cli.commands import probe
from simulator.cli.launchers import Spawning
from simulator.cli.main import configure
from simulator.errors import ConfigError
from simulator.evaluation.probe import Probe
from simulator.job.prepare import prepare

SMALL = "model.hidden=[8] task.width=4 probe.epochs=0"
PLAIN = f"{SMALL} task.augment=none local.shuffle=false local.batch_size=4 local.lr=0.02 rounds=1"
DIGITS = "partition.clients=4 model=resnet18 model.width=2 task.width=8 local.steps=2 rounds=1 probe.epochs=3"


def by_the_formula(z1, z2, temperature, others=()):
    def e(a, b):
        return torch.exp(F.cosine_similarity(a, b, 0) / temperature)

    both = [*z1, *z2]
    terms = [
        e(a, both[(i + len(z1)) % len(both)]) / sum(e(a, b) for b in [*both[:i], *both[i + 1 :], *others])
        for i, a in enumerate(both)
    ]
    return -torch.stack(terms).log().mean()


def test_the_hand_worked_losses():
    task, axes = config_of("task=simclr task.temperature=0.5").task, torch.eye(2)
    z, others = torch.stack([axes, axes], 1).requires_grad_(), torch.eye(2, requires_grad=True)
    assert task.losses(z, None).mean().item() == pytest.approx(0.239545, abs=1e-6)
    assert task.contrast(z, others, torch.tensor([False, False])).mean().item() == pytest.approx(0.239545, abs=1e-6)
    assert task.contrast(z, others[:0], torch.zeros(0, dtype=bool)).mean().item() == pytest.approx(0.239545, abs=1e-6)
    loss = task.contrast(z, others, torch.tensor([True, True])).mean()
    assert loss.item() == pytest.approx(0.877968, abs=1e-6)
    loss.backward()
    assert others.grad is None
    assert z.grad.abs().sum() > 0


@given(st.integers(1, 5), st.integers(0, 4), st.integers(0, 99))
def test_the_loss_is_the_formula(count, others, seed):
    torch.manual_seed(seed)
    z, others = torch.randn(count, 2, 3), torch.randn(others, 3)
    found = config_of("task=simclr").task.contrast(z, others, torch.ones(len(others), dtype=bool)).mean()
    assert found.item() == pytest.approx(by_the_formula(z[:, 0], z[:, 1], 0.1, others).item(), abs=1e-4)


def test_simsiam_stops_the_gradient_at_the_embeddings():
    z1, p1, z2, p2 = (torch.tensor(v, requires_grad=True) for v in ([1.0, 0], [3.0, 4], [0.0, 2], [1.0, 1]))
    output = torch.stack([torch.stack([z1, p1]), torch.stack([z2, p2])])[None]
    loss = config_of("task=simsiam").task.losses(output, None)
    assert loss.item() == pytest.approx(-(0.8 + 0.5**0.5) / 2)
    loss.backward()
    assert not z1.grad.any()
    assert not z2.grad.any()
    assert p1.grad.tolist() == pytest.approx([0.048, -0.036])


@pytest.mark.parametrize(
    ("task", "layers"),
    [
        ("simclr", [(512, 512), "affine", "relu", (512, 512), "plain"]),
        ("simsiam", [(2048, 512), "affine", "relu", (2048, 2048), "affine", "relu", (2048, 2048), "plain"]),
    ],
)
def test_the_published_heads(task, layers):
    def described(layer):
        if isinstance(layer, torch.nn.BatchNorm1d):
            return "affine" if layer.affine else "plain"
        return "relu" if isinstance(layer, torch.nn.ReLU) else tuple(layer.weight.shape)

    config = config_of(f"algorithm={task} model.hidden=[512]")
    module = config.task.architecture(config.model).build((6,), 3)
    assert list(map(described, module.projector)) == layers
    assert list(map(described, module.predictor or ())) == [(512, 2048), "affine", "relu", (2048, 512)] * (
        task == "simsiam"
    )


def plain_fedgc(module, arrays, ratios, momentum, clip):
    """As real clients would run it: the server sends gradients in the embeddings, and every message is detached."""
    clients = []
    for client in np.unique(arrays["client"]):
        own, x = copy.deepcopy(module).train(), torch.from_numpy(arrays["x"][arrays["client"] == client])
        optimizer = torch.optim.SGD(own.parameters(), 0.02, momentum)

        def step(loss, own=own, optimizer=optimizer):
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(own.parameters(), clip)
            optimizer.step()

        batches = [torch.stack([batch, batch], 1) for batch in x.split(4) if len(batch) > 1]
        for batch in batches:
            step(ratios[0] * by_the_formula(*own(batch).unbind(1), 0.1))
        clients.append((own, step, own(batches[-1]) if batches else None, len(x)))
    for own, step, z, _ in clients:
        if z is not None:
            others = [
                row
                for peer, _, each, _ in clients
                if peer is not own and each is not None
                for row in each[:, 1].detach()
            ]
            sent = z.detach().requires_grad_()
            (reply,) = torch.autograd.grad(by_the_formula(*sent.unbind(1), 0.1, others), sent)
            step(ratios[1] * (z * reply).sum())
    return {
        name: sum(own.state_dict()[name] * size for own, _, _, size in clients) / len(arrays["x"])
        for name, tensor in module.state_dict().items()
        if tensor.is_floating_point()
    }


@pytest.mark.parametrize("engine", ["serial", "stacked pack_size=3"])
@pytest.mark.parametrize(("ratios", "momentum", "clip"), [((1, 5), 0.9, 1e9), ((2, 3), 0, 0.05)])
def test_fedgc_equals_clients_and_a_server_that_exchange_detached_messages(run, npz, engine, ratios, momentum, clip):
    """The last batches hold 4, 3, 4 (and a skipped 1), 3 and no samples."""
    arrays = clients_of([8, 7, 13, 3, 1])
    common = f"{npz(**arrays)} algorithm=fedgc {PLAIN} engine={engine} local.momentum={momentum} local.clip={clip}"
    common += " algorithm.local_ratio={} algorithm.global_ratio={}".format(*ratios)
    expected = plain_fedgc(prepare(config_of(common)).module(), arrays, ratios, momentum, clip)
    result = run(common, nprocs=2)
    torch.testing.assert_close({name: result.weights[name] for name in expected}, expected, atol=1e-4, rtol=0)
    model = sum(tensor.nbytes for tensor in result.weights.values())
    assert result.summary["bytes/down"] == 5 * model + 14 * 2 * 4 * 4


@pytest.mark.parametrize("nprocs", [1, 2])
def test_central_simclr_warns_of_its_negatives_only_on_several_ranks(run, npz, nprocs):
    result = run(npz(**clients_of([8, 8])), PLAIN, "algorithm=centralized task=simclr", nprocs=nprocs)
    assert ("negatives are those of its own rank" in result.log) == (nprocs > 1)


def test_the_global_step_is_proportional_to_its_ratio(run, npz):
    common = npz(**clients_of([8, 7])), PLAIN
    local = run(*common, "algorithm=simclr").weights["projector.0.weight"]
    none, one, two = (
        run(*common, f"algorithm=fedgc algorithm.global_ratio={ratio}").weights["projector.0.weight"] - local
        for ratio in (0, 1, 2)
    )
    assert none.abs().max() < 1e-7 < 1e-4 < one.abs().max()
    torch.testing.assert_close(two, 2 * one, atol=1e-6, rtol=0)


def test_the_last_batch_is_embedded_again_with_the_same_views(npz):
    common = npz(**clients_of([7, 12], (1, 6, 6))), f"algorithm=fedgc {SMALL} local.batch_size=4 engine=serial"
    steps = rounds_of(" ".join(common))
    seen = []
    next(steps)[0].trainer.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    next(steps)
    assert [len(x) for x in seen] == [4, 4, 4, 4, 4, 3, 3, 4, 3]
    assert torch.equal(seen[2], seen[3])
    assert torch.equal(seen[2], seen[7])
    assert not torch.equal(*seen[2].unbind(1))


def test_clients_weigh_by_samples_held_whatever_their_steps(run, npz):
    arrays = clients_of([4, 12], classes=1)
    common = "algorithm=simclr local.steps=3", PLAIN
    alone = [run(npz(**{k: v[arrays["client"] == c] for k, v in arrays.items()}), *common).weights for c in (0, 1)]
    name = "projector.0.weight"
    torch.testing.assert_close(run(npz(**arrays), *common).weights[name], (alone[0][name] + 3 * alone[1][name]) / 4)


def test_labels_only_partition_the_data(run, npz):
    arrays = clients_of([8, 6], (1, 6, 6))
    one, other = (
        run(npz(**arrays | {"y": y}), f"algorithm=fedgc {SMALL} rounds=1") for y in (arrays["y"], arrays["y"][::-1])
    )
    assert one.model_bytes == other.model_bytes


@pytest.mark.parametrize("algorithm", ["fedprox", "centralized"])
def test_other_algorithms_train_these_tasks(run, algorithm):
    result = run(f"+experiment=simclr algorithm={algorithm} model=mlp rounds=4 probe.epochs=0 eval.every=0")
    assert result.config["task"]["name"] == "simclr"
    assert result.metrics[-1]["train/loss"] < result.metrics[0]["train/loss"] - 0.2


def test_the_monitor_is_a_weighted_vote_of_the_nearest_training_samples(run, npz):
    from sklearn.neighbors import KNeighborsClassifier

    train, test = clients_of([40]), clients_of([200], seed=1)
    common = f"{npz(**train, x_test=test['x'], y_test=test['y'])} algorithm=simclr {PLAIN} task.neighbours=5"
    common += " model.hidden=[32]"
    result, module = run(common, nprocs=2), prepare(config_of(common)).module().eval().requires_grad_(False)
    module.load_state_dict(result.weights)
    bank, queries = (module(torch.from_numpy(arrays["x"])) for arrays in (train, test))
    votes = KNeighborsClassifier(5, metric="cosine", weights=lambda distances: np.exp(-distances / 0.07))
    assert result.summary["test/knn_accuracy"] == pytest.approx(votes.fit(bank, train["y"]).score(queries, test["y"]))
    spread = F.normalize(module.projector(bank)).std(0, correction=0).mean() * 2
    assert result.summary["train/spread"] == pytest.approx(spread.item(), abs=1e-5)


def test_the_probe_equals_a_plain_loop(npz):
    train, test = clients_of([30]), clients_of([300], seed=1)
    fed, _, state = next(rounds_of(f"{npz(**train, x_test=test['x'], y_test=test['y'])} algorithm=simclr {PLAIN}"))
    found = Probe(6, 64, 0.5, 0.9, "none", False).score(fed, state["model"], lambda module, x: x)
    layer = torch.nn.Linear(6, 3)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    optimizer = torch.optim.SGD(layer.parameters(), 0.5, 0.9)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for _ in range(6):
        optimizer.zero_grad()
        F.cross_entropy(layer(torch.from_numpy(train["x"])), torch.from_numpy(train["y"])).backward()
        optimizer.step(), cosine.step()
    assert found == {"test/probe_accuracy": np.mean(layer(torch.from_numpy(test["x"])).argmax(1).numpy() == test["y"])}


@pytest.mark.parametrize("augment", ["none", "crop"])
def test_the_probe_leaves_parameters_and_buffers_alone(augment):
    fed, _, state = next(itertools.islice(rounds_of(f"algorithm=simclr {DIGITS} data.crop_padding=1"), 1, None))
    found = Probe(3, 256, 0.1, 0.9, augment, True).score(fed, state["model"], lambda module, x: module(x))
    assert found["test/probe_accuracy"] > 0.2
    torch.testing.assert_close(fed.trainer.layout.copy(), state["model"], atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", ["simsiam task.predictor=4", "fedavg"])
def test_the_command_repeats_the_runs_probe_and_changes_nothing(run, ranks, capsys, algorithm):
    result = run(DIGITS if "sim" in algorithm else "rounds=1", f"algorithm={algorithm}")
    before = contents(result.path)
    capsys.readouterr()
    probe(Spawning(ranks[2]), *configure(["probe", str(result.path), "nprocs=2"]).values(), result.path)
    found = json.loads(capsys.readouterr().out)["test/probe_accuracy"]
    assert found == result.summary["test/probe_accuracy"] if "sim" in algorithm else found > 0.85
    assert contents(result.path) == before


def test_a_pretrained_backbone_starts_a_supervised_run(run, tmp_path):
    pretrained = run("algorithm=simclr", DIGITS, "probe.epochs=0")
    common = "model=resnet18 model.width=2 rounds=0"
    started, fresh = run(common, f"init_weights={pretrained.path}/model.safetensors"), run(common)
    for name, tensor in started.weights.items():
        assert torch.equal(tensor, fresh.weights[name] if "head" in name else pretrained.weights[f"backbone.{name}"])
    assert "the layer head is new" in started.log
    for lost in ("backbone.", "backbone.body.3."):
        kept = {name: tensor for name, tensor in pretrained.weights.items() if not name.startswith(lost)}
        safetensors.torch.save_file(kept, tmp_path / "part")
        with pytest.raises(ConfigError, match=r"doesn't fit the model\. missing: body"):
            run(common, f"init_weights={tmp_path / 'part'}")


def test_a_users_module_loses_its_head_unless_it_has_none(npz):
    common = f"{npz(**clients_of([8]))} algorithm=simclr {custom('Plain')} task.augment=none +model.width=5"
    widths = [
        prepare(config_of(f"{common} {head}")).module().projector[0].in_features for head in ("", "task.head=none")
    ]
    assert widths == [5, 3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=simclr task=simsiam", "algorithm=simclr trains only task=simclr"),
        ("algorithm=simclr algorithm.temperature=1", "Did you mean task.temperature?"),
        ("task=simclr algorithm=fedper", "no personalised algorithm"),
        ("algorithm=simclr eval.finetune.epochs=1", "scores one global backbone"),
        ("algorithm=simclr data.augment=mixup", "no labels for mixup"),
        ("algorithm=simclr local.label_smoothing=0.1", "must be 0 with task=simclr"),
        ("algorithm=simclr local.batch_size=1", "at least 2"),
        ("algorithm=simclr data=synthetic", "task.augment: resized_crop, flip, jitter, grey, blur need images"),
        ("algorithm=simclr model=linear", "task.head=head: leaves no trainable body"),
        ("algorithm=simclr probe.augment=scale", "probe.augment: scale is for text detection"),
    ],
)
def test_what_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(ConfigError) as caught:
        prepare(config_of(overrides))
    assert message in str(caught.value)
