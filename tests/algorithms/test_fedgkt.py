"""FedGKT against hand-worked numbers and a plain loop."""

import copy

import nets
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, custom, rounds_of

from simulator.algorithms import fedgkt
from simulator.algorithms.fedgkt import distillation
from simulator.models.networks.servers import server_model

GKT = f"algorithm=fedgkt {custom('Plain')} algorithm.cut=a algorithm.server_target=nets.Behind local.batch_size=4"


def test_distillation():
    student, teacher = (torch.tensor([each], requires_grad=True) for each in ([0.0, 1, 0], [3.0, 0, 0]))
    (value := distillation(student, teacher, 3)).backward()
    assert value.item() == pytest.approx(1.588582, abs=1e-5)
    assert distillation(student, student, 3).item() == 0
    assert teacher.grad is None


def test_the_models_have_the_papers_sizes():
    client = config_of("model=resnet8").model.build((3, 32, 32), 10)
    features = client.body[:3](torch.zeros(2, 3, 32, 32)).detach()
    assert features.shape[1:] == (16, 32, 32)
    sizes = [sum(p.numel() for p in each.parameters()) for each in (client, server_model(None, 6, features, 10, 0))]
    assert sizes == [10_586, 590_858]


def plain_fedgkt(first, server, data, rounds):
    """Client batches of 4 and server batches of 7, in the file's order, with AMSGrad on both sides."""

    def adam(model, lr):
        return torch.optim.Adam(model.parameters(), lr, weight_decay=0.05, amsgrad=True)

    def epoch(model, optimizer, size, alpha, *tensors):
        for x, y, teacher in zip(*(each.split(size) for each in tensors), strict=True):
            optimizer.zero_grad()
            kd = F.kl_div((model(x) / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
            (F.cross_entropy(model(x), y) + alpha * 4 * kd).backward()
            optimizer.step()

    clients = [copy.deepcopy(first) for _ in data]
    optimizers, central = [adam(client, 0.02) for client in clients], adam(server, 0.01)
    replies = [torch.zeros(len(y), 3) for _, y in data]
    for number in range(rounds):
        for client, optimizer, (x, y), reply in zip(clients, optimizers, data, replies, strict=True):
            epoch(client, optimizer, 4, 0.5 * (number > 0), x, y, reply)
        uploads = [(client.a(x).detach(), y, client(x).detach()) for client, (x, y) in zip(clients, data, strict=True)]
        for _ in range(2):
            epoch(server, central, 7, 0.25, *map(torch.cat, zip(*uploads, strict=True)))
        replies = [server(features).detach() for features, _, _ in uploads]
    return clients


@pytest.mark.parametrize(("engine", "nprocs", "memory"), [("stacked", 1, 9), ("serial", 1, 0), ("stacked", 3, 0)])
def test_three_rounds_match_a_plain_loop(run, npz, tmp_path, engine, nprocs, memory):
    """A fourth client has test data only, so it is unseen. With no memory, the features go to disk."""
    arrays, test = clients_of([9, 14, 6]), clients_of([8, 8, 8, 8], seed=1)
    torch.manual_seed(0)
    safetensors.torch.save_file((first := nets.Plain()).state_dict(), tmp_path / "first")
    common = npz(**arrays, **{f"{key}_test": value for key, value in test.items()}), GKT, f"engine={engine}"
    common += (
        f"init_weights={tmp_path / 'first'} state_memory={memory} local.shuffle=false",
        "local.optimizer=adam local.lr=0.02",
        "local.weight_decay=0.05 local.amsgrad=true algorithm.temperature=2 algorithm.alpha=0.5",
        "algorithm={server_alpha:0.25,server_epochs:2,server_batch_size:7,server_lr:0.01}",
        "algorithm={server_amsgrad:true,server_weight_decay:0.05}",
    )
    (server := nets.Behind()).load_state_dict(run(*common, "rounds=0").weights)
    data = [[torch.from_numpy(arrays[key][arrays["client"] == k]) for key in "xy"] for k in range(3)]
    clients = plain_fedgkt(first, server, data, 3)

    result = run(*common, "rounds=3", nprocs=nprocs)
    torch.testing.assert_close(result.weights, dict(server.state_dict()), atol=1e-4, rtol=0)
    assert list(result.personal) == ["0", "1", "2"]
    scores = []
    for k, client in enumerate(clients):
        torch.testing.assert_close(result.personal[str(k)], dict(client.state_dict()), atol=1e-4, rtol=0)
        x, y = (torch.from_numpy(test[key][test["client"] == k]) for key in "xy")
        scores.append([(each.argmax(1) == y).float().mean() for each in (server(client.a(x)), client(x))])
    found = result.summary["personal/accuracy"], result.summary["personal/client_accuracy"]
    assert found == pytest.approx(np.mean(scores, 0))
    assert all(row["train/loss"] > 0 and row["server/loss"] > 0 for row in result.metrics)
    assert "test/accuracy" not in result.summary


def test_with_shuffling_every_teacher_row_belongs_to_its_sample(npz, monkeypatch):
    """Both models pass on the first feature, which is the sample's number, as their first logit."""
    arrays = clients_of([9, 14, 6])
    arrays["x"][:, 0] = np.arange(1, 30)
    pairs = []
    monkeypatch.setattr(fedgkt, "distillation", lambda *both: pairs.append(both[:2]) or distillation(*both))
    models = f"{custom('Echo')} algorithm.server_target=nets.Echo algorithm.server_batch_size=5 engine=serial"
    steps = rounds_of(f"{npz(**arrays)} {GKT} {models}")
    next(steps), next(steps), pairs.clear(), next(steps)
    own, teacher = (torch.cat(side)[:, 0].tolist() for side in zip(*pairs, strict=True))
    assert own == teacher
    assert sorted(own) == sorted([*range(1, 30)] * 2)
    assert own[29:] != sorted(own[29:])


def test_an_export_is_not_augmented_and_changes_nothing(npz):
    overrides = f"{npz(**clients_of([9], (2, 8, 8)))} algorithm=fedgkt model=resnet8 data.augment=[crop,flip,erase]"
    fed, algorithm, state = next(rounds_of(f"{overrides} algorithm.server_blocks=1"))
    fed.begin(1)
    found = []
    for megabytes in (9, 0):
        fed.clients.megabytes = megabytes
        with fed.central.uploads(
            fed.sample(), fed.trainer.layout.expanded(state["model"], 1), algorithm.cut
        ) as uploads:
            assert uploads.spilled == (not megabytes)
            found.append([uploads.outputs, *uploads.chunks(9)])
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert not any(tensor.requires_grad for tensor in found[0])
    torch.testing.assert_close(fed.trainer.layout.copy(), state["model"], atol=0, rtol=0)


def test_test_data_reaches_neither_the_server_nor_the_traffic(run, npz):
    arrays, test = clients_of([9, 14, 6]), clients_of([50], seed=1)
    without, with_test = (
        run(npz(**arrays, **more), GKT, "rounds=2") for more in ({}, {"x_test": test["x"], "y_test": test["y"]})
    )
    assert without.model_bytes == with_test.model_bytes
    # A sample is 8 features, 3 logits and a label up, and 3 logits down.
    assert (with_test.summary["bytes/up"], with_test.summary["bytes/down"]) == (2 * 29 * (32 + 12 + 8), 2 * 29 * 12)


def test_a_cohort_with_fewer_samples_than_ranks(run, npz):
    common = npz(**clients_of([1, 2, 1])), GKT, "rounds=3 clients_per_round=1"
    torch.testing.assert_close(run(*common, nprocs=3).weights, run(*common).weights, atol=1e-5, rtol=0)
