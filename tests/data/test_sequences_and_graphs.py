"""Labels for each token or node, graphs, several targets, and losses that weigh tokens."""

import copy
import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import after, config_of
from hypothesis import given, strategies as st
from torch import nn

import simulator
from simulator.data.files import cache
from simulator.engine.batches.loader import padded_size
from simulator.errors import ConfigError

PLAIN = "device=cpu partition=natural data.test_fraction=0 local.shuffle=false local.batch_size=4 local.lr=0.2"
RNG = np.random.default_rng(0)
TEXTS = [torch.tensor(RNG.integers(1, 9, length)) for length in RNG.integers(2, 20, 18)]
TAGS = [torch.where(own == 1, -100, own % 3).index_fill(0, torch.tensor(0), 1) for own in TEXTS]
CLIENTS = [row // 6 for row in range(18)]


@pytest.fixture
def train(tmp_path):
    return lambda overrides, **given: simulator.run(
        f"{PLAIN} {overrides} run_dir={tmp_path}/{len(list(tmp_path.iterdir()))}", **given
    )


def plain_round(model, loss_of, size=4):
    """FedAvg on three clients of six samples. `loss_of` gives one sample's summed loss, and how much that counts."""
    models = [copy.deepcopy(model) for _ in range(3)]
    for client, local in enumerate(models):
        optimizer = torch.optim.SGD(local.parameters(), 0.2)
        for batch in torch.arange(6 * client, 6 * client + 6).split(size):
            losses, counts = zip(*(loss_of(local, row) for row in batch.tolist()), strict=True)
            optimizer.zero_grad()
            (sum(losses) / sum(counts)).backward()
            optimizer.step()
    return {name: sum(each.state_dict()[name] for each in models) / 3 for name in model.state_dict()}


class Tagger(nn.Module):
    """It looks both ways, so padding matters unless it has a mask."""

    def __init__(self, outputs=3):
        super().__init__()
        self.tokens, self.head = nn.Embedding(9, 5), nn.Linear(5, outputs)

    def forward(self, x, mask=None):
        states = self.tokens(x)
        real = (torch.ones_like(x) if mask is None else mask)[..., None]
        return self.head(states + (states * real).sum(1, keepdim=True) / real.sum(1, keepdim=True))


class Unmasked(Tagger):
    def forward(self, x):
        return super().forward(x)


def tag_loss(model, row):
    return F.cross_entropy(model(TEXTS[row][None])[0], TAGS[row], reduction="sum"), (TAGS[row] >= 0).sum()


def token_losses(output, y):
    return F.cross_entropy(output.mT, y, reduction="none")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (Tagger, "engine=serial local.batch_size=2 local.accumulate=2"),
        (Tagger, "engine=stacked pack_size=3 local.batch_size=2 local.accumulate=2"),
        (Tagger, f"engine=stacked pack_size=3 task.loss={__name__}.token_losses"),
        (Tagger, "engine=serial algorithm=fedsam algorithm.rho=1e-9"),
        (Unmasked, ""),
    ],
)
def test_tagging_weighs_tokens_alike_also_under_accumulation(train, kind, more):
    model = kind()
    result = train(f"rounds=1 {more}", model=model, data=list(zip(TEXTS, TAGS, CLIENTS, strict=True)))
    assert result.summary["task"] == "tagging"
    torch.testing.assert_close(result.model.state_dict(), plain_round(model, tag_loss), atol=1e-6, rtol=0)


def test_tagging_is_scored_by_token(train):
    from sklearn.metrics import f1_score

    data = {
        "train": list(zip(TEXTS[:9], TAGS, CLIENTS, strict=False)),
        "test": list(zip(TEXTS, TAGS, [0] * 18, strict=True))[9:],
    }
    result = train("rounds=2 eval.metrics=[f1]", model=Tagger(), data=data)
    logits, tags = torch.cat([result.model(own[None])[0] for own in TEXTS[9:]]), torch.cat(TAGS[9:])
    said, true = logits.argmax(1)[tags >= 0], tags[tags >= 0]
    expected = (
        F.cross_entropy(logits, tags).item(),
        (said == true).float().mean().item(),
        f1_score(true, said, average="macro"),
    )
    assert [result.summary[f"test/{name}"] for name in ("loss", "accuracy", "f1")] == pytest.approx(expected, rel=1e-5)


class Uniform(nn.Module):
    """After token 0, class 0 costs 4. After token 1, it costs nothing."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor([[0, np.log(np.e**4 - 1)], [0, -99]]).float(), False)

    def forward(self, x):
        return self.table(x)


@pytest.mark.parametrize("more", ["engine=serial", "engine=stacked", "algorithm=centralized"])
def test_answers_of_one_and_three_tokens_give_a_loss_of_1_and_not_2(train, more):
    data = np.array([[0, 0, 0], [1, 1, 1]]), np.array([[0, -100, -100], [0, 0, 0]]), np.zeros(2, int)
    result = train(
        f"task=next_token rounds=1 local.lr=0 local.batch_size=1 local.accumulate=2 {more}", model=Uniform(), data=data
    )
    assert result.summary["train/loss"] == pytest.approx(1)


def test_ready_made_labels_are_read_alike_from_any_source(train, tmp_path):
    import datasets
    import transformers

    ids = torch.nn.utils.rnn.pad_sequence([F.pad(own, (0, 1)) for own in TEXTS], True)
    mask = (torch.arange(ids.shape[1]) <= torch.tensor(list(map(len, TEXTS)))[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100).index_fill(1, torch.arange(2), -100)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=9, n_embd=8, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0, initializer_range=0.3
        )
    )
    expected = model.eval()(input_ids=ids[12:], attention_mask=mask[12:], labels=labels[12:]).loss.item()
    columns = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    rows = [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]
    short = [{key: row[key][row["attention_mask"] > 0].tolist() for key in ("input_ids", "labels")} for row in rows]
    parts = {"train": datasets.Dataset.from_list(short[:12]), "test": datasets.Dataset.from_list(short[12:])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    shifted = {"x": ids[:12, :-1], "y": labels[:12, 1:], "x_test": ids[12:, :-1], "y_test": labels[12:, 1:]}
    sources = [("", {"train": rows[:12], "test": rows[12:]}), ("task=next_token", shifted)]
    for overrides, data in [*sources, (f"data=huggingface data.path={tmp_path}/set data.label=labels", None)]:
        result = train(f"{overrides} rounds=0 partition=iid partition.clients=2 engine=serial", model=model, data=data)
        assert result.summary["test/loss"] == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_a_bucket_holds_its_longest_sample_with_little_to_spare(longest, more):
    size = padded_size(longest, longest + more, "bucket")
    assert longest <= size <= min(longest + more, max(8, 1.5 * longest))
    assert size == longest + more or size >> (size & -size).bit_length() - 1 in (1, 3)


class Widths(Tagger):
    def forward(self, ids, big, mask):
        assert (big.dtype, int(big[0])) == (torch.int64, 2**40 + 1)
        SEEN.append(ids.shape[1])
        return super().forward(ids, mask)[:, 0]


SEEN = []


def outlier():
    return [((torch.full((512 if row == 0 else 7,), 1 + row % 8), 2**40 + 1), row % 3, row // 8) for row in range(80)]


@pytest.mark.parametrize("in_memory", [2**30, 64])
def test_only_the_step_with_the_long_text_is_wide_and_integers_stay_whole(monkeypatch, in_memory):
    monkeypatch.setattr(cache, "IN_MEMORY", in_memory)
    given = f"data=custom data._target_={__name__}.outlier model=custom model._target_={__name__}.Widths"
    fed, _ = after(1, f"{given} {PLAIN} engine=serial")
    assert sorted(SEEN[-20:]) == [8] * 19 + [512]
    assert isinstance(fed.data.x.columns[0,].values, cache.Mapped) == (in_memory == 64)


def graphs(by_node):
    from torch_geometric.data import Data

    torch.manual_seed(0)
    found = []
    for row, nodes in enumerate(torch.randint(1, 7, (18,)).tolist()):
        edges, y = torch.randint(nodes, (2, row % 5 * 2)), torch.randint(3, (nodes if by_node else 1,))
        found.append(Data(x=torch.randn(nodes, 4), edge_index=edges, y=y, client=CLIENTS[row]))
    return found


class NodeNet(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.layer = GCNConv(4, 3)

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


class GraphNet(NodeNet):
    def forward(self, data):
        from torch_geometric.nn import global_mean_pool

        return global_mean_pool(self.layer(data.x, data.edge_index), data.batch)


@pytest.mark.parametrize("by_node", [False, True])
def test_graphs_of_pytorch_geometric_train_as_in_a_plain_loop(train, by_node):
    data, model = graphs(by_node), NodeNet() if by_node else GraphNet()

    def loss_of(model, row):
        output = model(data[row].x, data[row].edge_index) if by_node else model(data[row])
        return F.cross_entropy(output, data[row].y, reduction="sum"), len(output)

    found = train("rounds=1", model=model, data=data).model.state_dict()
    torch.testing.assert_close(found, plain_round(model, loss_of), atol=1e-6, rtol=0)


def test_a_graph_for_each_client_is_split_by_its_masks(train):
    data = [own for own in graphs(True) if own.num_nodes > 2][:3]
    for client, own in enumerate(data):
        own.client, own.train_mask = client, torch.arange(own.num_nodes) < 2
        own.test_mask = ~own.train_mask
    result = train("rounds=2", model=NodeNet(), data=data)
    logits = torch.cat([result.model(own.x, own.edge_index)[2:] for own in data])
    assert result.summary["test/loss"] == pytest.approx(
        F.cross_entropy(logits, torch.cat([own.y[2:] for own in data])).item()
    )


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(9, 3)

    def forward(self, ids, offsets):
        return self.bag(ids, offsets)


def end_to_end(texts):
    return torch.cat(texts), torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)


def test_a_collate_of_the_users_gets_unpadded_samples(train):
    model, y = Bags(), [int(own[0]) % 3 for own in TEXTS]
    expected = plain_round(
        model, lambda own, row: (F.cross_entropy(own(*end_to_end([TEXTS[row]])), torch.tensor([y[row]])), 1)
    )
    found = train("rounds=1", model=model, data=list(zip(TEXTS, y, CLIENTS, strict=True)), collate=end_to_end)
    torch.testing.assert_close(found.model.state_dict(), expected, atol=1e-6, rtol=0)


class Steps(simulator.Task):
    """A number for each step."""

    def loss(self, output, y):
        return ((output[..., 0] - y.values).square() * y.mask()).sum(1) / y.mask().sum(1)

    def sample_weights(self, y):
        return y.mask().sum(1)

    def batch_sums(self, output, y):
        return {"both": torch.stack([((output[..., 0] - y.values).abs() * y.mask()).sum(), y.mask().sum()])}

    def metrics_of_sums(self, sums):
        return {"mae": sums["both"][0] / sums["both"][1]}


@pytest.mark.parametrize(("kind", "more"), [(Tagger, "engine=stacked pack_size=3"), (Unmasked, "")])
def test_a_task_of_the_users_weighs_its_samples_and_adds_its_metrics_up_by_client(train, kind, more):
    model, y = kind(1), [own.float().sqrt() for own in TEXTS]
    test = [(own.flip(0).roll(1), target + 1, client) for own, target, client in zip(TEXTS, y, CLIENTS, strict=True)]
    data = {"train": list(zip(TEXTS, y, CLIENTS, strict=True)), "test": test}
    result = train(f"rounds=1 {more}", model=model, data=data, task=Steps())
    expected = plain_round(
        model, lambda own, row: ((own(TEXTS[row][None])[0, :, 0] - y[row]).square().sum(), len(y[row]))
    )
    torch.testing.assert_close(result.model.state_dict(), expected, atol=2e-6, rtol=0)
    errors = [result.model(x[None])[0, :, 0].detach() - target for x, target, _ in test]
    assert result.summary["test/mae"] == pytest.approx(torch.cat(errors).abs().mean().item(), rel=1e-5)
    assert result.summary["test/loss"] == pytest.approx(torch.cat(errors).square().mean().item(), rel=1e-5)
    by_client = [
        float(row["test/mae"]) for row in csv.DictReader((result.run_dir / "clients.csv").read_text().splitlines())
    ]
    assert by_client == pytest.approx([torch.cat(errors[k : k + 6]).abs().mean().item() for k in (0, 6, 12)], rel=1e-5)
    tuned = train(f"rounds=1 eval.finetune.epochs=1 eval.finetune.lr=0 {more}", model=model, data=data, task=Steps())
    assert tuned.summary["personal/mae"] == pytest.approx(np.mean(by_client), rel=1e-5)
    with pytest.raises(ConfigError, match="whose mean would count the targets' padding"):
        train("task=custom", model=model, data=data, loss=lambda output, y: output[..., 0] - y.values)


def test_several_columns_of_a_table_are_one_target(tmp_path):
    lines = [f"{RNG.normal():.3f},{RNG.normal():.3f},{row + 0.5},{row % 2}" for row in range(30)]
    (path := tmp_path / "patients.csv").write_text("\n".join(["a,b,time,event", *lines]))
    overrides = f"data=csv data.path={path} data.label=[time,event] data.test_fraction=0 partition.clients=2"
    fed, _ = after(0, f"{overrides} task=custom task.loss=torch.nn.MSELoss")
    assert (fed.data.x.shape, fed.data.target[3].tolist()) == ((30, 2), [3.5, 1])
    assert config_of(overrides).data.labels == ("time", "event")
