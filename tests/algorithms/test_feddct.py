"""FedDCT: dividing, clusters, the co-training loss, and a loop that really cuts the sub-models apart."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, rounds_of

from simulator.algorithms.feddct import jensen_shannon

SPLITS = [1, 2, 4, 8, 16, 32]


def ensemble_of(overrides, shape, classes):
    config = config_of(f"algorithm=feddct {overrides}")
    return config.algorithm.architecture(config.model).build(shape, classes)


def test_widths_are_divided_by_the_square_root():
    resnet, wide = config_of("model=resnet110").model, config_of("model=wide_resnet model.dropout=0.4").model
    assert [resnet.divided(split).width for split in SPLITS] == [16, 12, 8, 6, 4, 3]
    assert [wide.divided(split).factor for split in SPLITS] == [8, 6, 4, 3, 2, 1]
    assert wide.divided(4).dropout == 0.1


@pytest.mark.parametrize(("split", "millions"), [(1, 36.5), (2, 35.8), (4, 36.7)])
def test_a_divided_wrn_28_10_has_the_published_size(split, millions):
    with torch.device("meta"):
        module = ensemble_of(
            f"model=wide_resnet model.depth=28 model.factor=10 algorithm.split={split}", (3, 32, 32), 100
        )
    assert sum(p.numel() for p in module.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


def test_the_weight_ramps_over_rounds(run):
    algorithm = config_of("algorithm=feddct").algorithm
    assert [algorithm.weight(done) for done in (0, 20, 40, 99)] == [0.005, 0.25, 0.5, 0.5]
    result = run("algorithm=feddct algorithm.ramp=2 rounds=3 clients_per_round=4 local.epochs=2")
    assert [row["train/cotraining"] for row in result.metrics] == [0.005, 0.25, 0.5]


def test_jensen_shannon():
    def of(*logits):
        tensor = torch.tensor([logits], dtype=torch.float32, requires_grad=True)
        (value := jensen_shannon(tensor).sum()).backward()
        assert tensor.grad.isfinite().all()
        return value.item()

    assert of([2, 0, 0], [0, 2, 0]) == pytest.approx(0.292899, abs=1e-6)
    assert of([1, 2, 3], [1, 2, 3]) == of([1, 2, 3]) == pytest.approx(0, abs=1e-7)
    assert of([1000, -1000, 0], [-1000, 1000, 0], [0, 0, 1000]) == pytest.approx(math.log(3))


def clusters_of(overrides, number):
    fed, algorithm, _ = next(rounds_of(f"algorithm=feddct engine=serial {overrides}"))
    fed.begin(number)
    return np.stack([turn.clients for turn in algorithm.turns(fed)], 1), fed.sample().clients


@pytest.mark.parametrize("kind", ["random", "fixed"])
@pytest.mark.parametrize(("size", "drawn", "clients"), [(1, 3, 7), (3, 8, 8), (4, 9, 23), (5, 5, 6)])
def test_each_chosen_client_is_in_exactly_one_cluster(kind, size, drawn, clients):
    settings = f"algorithm.split={size} algorithm.clusters={kind} clients_per_round={drawn} partition.clients={clients}"
    clusters, _ = clusters_of(settings, size)
    assert clusters.shape == (drawn // size, size)
    assert len(set(clusters.ravel()) & set(range(clients))) == clusters.size
    if kind == "fixed":
        assert (clusters % size == np.arange(size)).all()
        assert (np.diff(clusters) == 1).all()


def test_random_clusters_change_between_rounds_and_hold_the_usual_cohort():
    (one, _), (two, _) = (clusters_of("partition.clients=20", number) for number in (1, 2))
    assert set(map(frozenset, one)) != set(map(frozenset, two))
    clusters, cohort = clusters_of("partition.clients=50 clients_per_round=8", 3)
    assert sorted(clusters.ravel()) == cohort.tolist()


def step_across_the_cut(ensemble, x, y, weight):
    """Leaves the gradients of one batch in `ensemble`, by messages between the main client and the members."""
    activations = [member.body[:3](x) for member in ensemble.members]
    received = [each.detach().requires_grad_() for each in activations]
    logits = [member.head(member.body[3:](each)) for member, each in zip(ensemble.members, received, strict=True)]
    p = torch.stack(logits).softmax(2)
    entropy = lambda p: -(p * p.log()).sum(-1)  # noqa: E731
    js = (entropy(p.mean(0)) - entropy(p).mean(0)).mean()
    (sum(F.cross_entropy(z, y, label_smoothing=0.1) for z in logits) + weight * js).backward()
    for activation, returned in zip(activations, received, strict=True):
        activation.backward(returned.grad)


@pytest.mark.parametrize("engine", ["stacked", "serial"])
@pytest.mark.parametrize("mu", [0, 0.7])
def test_two_rounds_match_split_back_propagation_with_a_rotating_main_client(run, npz, engine, mu):
    arrays, clusters = clients_of([6, 10, 3, 8, 4]), [(0, 1), (2, 3)]
    model = "model.hidden=[8,8] algorithm.split=2"
    common = npz(**arrays), f"algorithm=feddct {model} algorithm.clusters=fixed algorithm.ramp=2 algorithm.mu={mu}"
    common += (f"engine={engine} local.shuffle=false local.batch_size=4 local.momentum=0.5 local.label_smoothing=0.1",)
    ensemble = ensemble_of(model, (6,), 3)
    ensemble.load_state_dict(run(*common, "rounds=0").weights)
    assert not torch.equal(*(member.head.weight for member in ensemble.members))
    for weight in (0.005, 0.25):
        copies = [copy.deepcopy(ensemble) for _ in clusters]
        for cluster, own in zip(clusters, copies, strict=True):
            for main in cluster:
                optimizer = torch.optim.SGD(own.parameters(), 0.05, momentum=0.5)
                x, y = (torch.from_numpy(arrays[key][arrays["client"] == main]).split(4) for key in "xy")
                for batch in zip(x, y, strict=True):
                    optimizer.zero_grad()
                    step_across_the_cut(own, *batch, weight)
                    for p, anchor in zip(own.parameters(), ensemble.parameters(), strict=True):
                        p.grad += mu * (p - anchor).detach()
                    optimizer.step()
        one, two = (own.state_dict() for own in copies)
        ensemble.load_state_dict({key: (16 * one[key] + 11 * two[key]) / 27 for key in one})
    result = run(*common, "rounds=2 pack_size=2")
    assert "so 1 sit each round out" in result.log
    assert "are in no fixed cluster" in result.log
    torch.testing.assert_close(result.weights, dict(ensemble.state_dict()), atol=1e-5, rtol=0)


def test_views_differ_but_share_their_labels_and_their_mixing(npz):
    """Each image is flat, with its own row number for a value, so a view's largest pixel tells what was mixed."""
    x = np.arange(1, 9, dtype=np.float32).reshape(8, 1, 1, 1) * np.ones((1, 6, 6), np.float32)
    data = npz(x=x, y=np.arange(8), client=[0] * 8)
    fed, _, state = next(
        rounds_of(f"{data} data.augment=[crop,mixup] data.crop_padding=1 data.mixup_alpha=5 engine=serial")
    )
    fed.begin(1)
    batches = []

    def loss(module, batch):
        batches.append(batch)
        return batch.loss(module(batch.x[:, 0]))

    fed.exchange(fed.sample(), lambda pack: pack.fit(state["model"], loss=loss, views=3) and {})
    (batch,) = batches
    share, partner, _ = batch.partner
    assert (len(share.unique()), sorted(partner.tolist())) == (1, list(range(8)))
    expected = share * (batch.y + 1) + (1 - share) * (partner + 1)
    torch.testing.assert_close(batch.x.amax((2, 3, 4)), expected.unsqueeze(1).expand(8, 3))
    assert not torch.equal(batch.x[:, 0], batch.x[:, 1])


@pytest.mark.parametrize("combine", ["logits", "softmax", "max"])
def test_the_ensemble_and_each_sub_model_are_scored(run, npz, combine):
    arrays, settings = clients_of([40] * 4, classes=10), f"algorithm.combine={combine} algorithm.split=2"
    result = run(
        npz(**clients_of([40] * 4, classes=10, seed=1), x_test=arrays["x"], y_test=arrays["y"]),
        "algorithm=feddct rounds=2 local.lr=0.5",
        settings,
    )
    (ensemble := ensemble_of(settings, (6,), 10)).load_state_dict(result.weights)
    one, two = (member(torch.from_numpy(arrays["x"])).detach() for member in ensemble.members)
    together = {"logits": one + two, "softmax": one.softmax(1) + two.softmax(1), "max": one.maximum(two)}[combine]
    for name, scores in {"": together, "sub1/": one, "sub2/": two}.items():
        place = (scores > scores[range(160), arrays["y"], None]).sum(1).numpy()
        assert result.summary[f"test/{name}accuracy"] == pytest.approx((place < 1).mean())
        assert result.summary[f"test/{name}accuracy_top5"] == pytest.approx((place < 5).mean())
