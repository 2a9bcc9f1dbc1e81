"""Tensors that share memory with a parameter.

The runs in fixtures/tied are from release 61ec109, which kept such tensors as weights of their own. They are never
made again. Between them they have momentum on both sides, control variates and top-k's residuals.
"""

import copy
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import Run, clients_of, config_of, engines
from torch import nn

import simulator
from simulator.cli.main import main
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.models.tying import copy_of, named_aliases, tie, untie

ARRAYS = clients_of([7, 12, 9, 4])
TRAINING = "local.shuffle=false local.batch_size=4 local.lr=0.3"
VIEWS = {
    "same": lambda w: w,
    "transposed": lambda w: w.t(),
    "block": lambda w: w[1:3, 2:5].t(),
    "row": lambda w: w[2],
    "reshaped": lambda w: w.as_strided((2, 3, 2), (2, 4, 1), 5),
    "strided": lambda w: w[1:, ::2],
    "diagonal": lambda w: w.diagonal(1),
    "expanded": lambda w: w[1].expand(3, 6),
    "scalar": lambda w: w[3, 1],
}


def transposed():
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    model[2].weight = nn.Parameter(model[0].weight.t())
    return model


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = transposed()
        weight = self.inner[0].weight
        self.strided = nn.Parameter(weight[1:, ::2])
        self.frozen = nn.Parameter(weight[0], requires_grad=False)
        self.register_buffer("row", weight.detach()[1])
        self.register_buffer("unsaved", weight.detach()[2], persistent=False)
        self.column = weight.detach()[:3, 0]

    def forward(self, x):
        return self.inner(x * self.frozen + self.row - self.unsaved) @ self.strided + self.column


def recurrent():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.RNN(3, 3, batch_first=True), nn.Linear(3, 3)
            self.rnn.weight_hh_l0 = nn.Parameter(self.rnn.weight_ih_l0.t())

        def forward(self, x):
            return self.head(self.rnn(x.view(-1, 2, 3))[0][:, -1])

    return Recurrent()


@pytest.fixture
def words(npz):
    return lambda name="transposed": f"{npz(**ARRAYS)} {TRAINING} model=custom model._target_={__name__}.{name}"


def by_hand(model, rounds):
    """FedAvg with torch's own SGD, on a module that is never copied."""
    x, y, client = map(torch.as_tensor, ARRAYS.values())
    for _ in range(rounds):
        start = {name: w.clone() for name, w in model.state_dict().items()}
        mean = dict.fromkeys(start, 0)
        for rows in ((client == k).nonzero()[:, 0] for k in client.unique()):
            model.load_state_dict(start)
            optimizer = torch.optim.SGD(model.parameters(), 0.3)
            for batch in rows.split(4):
                optimizer.zero_grad()
                F.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            mean = {name: mean[name] + w * len(rows) / len(y) for name, w in model.state_dict().items()}
        model.load_state_dict(mean)
    return dict(model.state_dict())


def save(weights, path):
    safetensors.torch.save_file({name: w.contiguous().clone() for name, w in weights.items()}, path)


def is_tied(weights):
    return torch.equal(weights["2.weight"], weights["0.weight"].T)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("owner", [lambda: torch.randn(4, 6), lambda: torch.randn(6, 4).T], ids=["rows", "columns"])
def test_an_alias_follows_its_owner_whatever_that_ones_strides(view, owner):
    module = nn.Module()
    module.w = nn.Parameter(owner())
    module.register_buffer("v", view(module.w))
    (alias,) = named_aliases(tie(module)).values()
    stack = torch.randn(3, 4, 6, requires_grad=True)
    expected = torch.stack([view(torch.empty_like(module.w).copy_(w)) for w in stack])
    found = torch.vmap(alias.of)(stack)
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), stack) for each in (found, expected)))
    other = copy.deepcopy(module).double()
    nn.init.ones_(other.w)
    assert (other.v.dtype, other.v.unique().tolist()) == (torch.float64, [1])
    assert untie(module).v.data_ptr() == view(module.w).data_ptr()


@engines
@pytest.mark.parametrize("build", [transposed, EveryKind, recurrent])
def test_it_trains_as_in_a_plain_loop(run, words, engine, build, tmp_path):
    torch.manual_seed(0)
    model = build()
    save(model.state_dict(), tmp_path / "first")
    result = run(words(build.__name__), engine, f"rounds=2 init_weights={tmp_path / 'first'}")
    torch.testing.assert_close(result.weights, by_hand(model, 2))


@pytest.mark.parametrize(
    "more",
    [
        "algorithm=scaffold server=adam compression=topk compression.fraction=0.3",
        pytest.param("privacy=gaussian privacy.noise_multiplier=0.1", marks=pytest.mark.slow),
        pytest.param("privacy=dp_sgd local.shuffle=true", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_and_a_resumed_run_give_the_same_bits(run, words, more):
    common = words(), more, "pack_size=2"
    part = run(*common, "rounds=1")
    whole = shutil.copytree(part.path, part.path.with_name("copy"))  # With the secret of its noise.
    run("resume=true rounds=2", folder=part.path)
    assert run("resume=true rounds=2", folder=whole, nprocs=2).outcome == part.outcome
    assert "privacy" in more or run(*common, "rounds=2").outcome == part.outcome
    assert is_tied(part.weights)


@pytest.mark.parametrize("algorithm", ["local", "ditto"])
def test_personal_models_hold_every_name(run, words, algorithm):
    one, other, *_ = run(words(), f"algorithm={algorithm} rounds=1").personal.values()
    assert one.keys() == transposed().state_dict().keys()
    assert is_tied(one)
    assert not torch.equal(one["2.weight"], other["2.weight"])


def test_only_takes_either_name(run, words):
    choosing = "rounds=1 algorithm=custom algorithm._target_=methods.Choosing +algorithm.only="
    owner, alias = (run(words(), f"{choosing}[['{name}']]").weights for name in ("0.weight", "2.weight"))
    first = run(words(), "rounds=0").weights
    torch.testing.assert_close(owner, alias, atol=0, rtol=0)
    assert [name for name in sorted(first) if not torch.equal(first[name], alias[name])] == ["0.weight", "2.weight"]


def test_first_weights_may_have_either_name_but_not_two_values(words, tmp_path):
    weights = transposed().state_dict()

    def loaded(given):
        save(given, tmp_path / "w")
        return dict(prepare(config_of(f"{words()} init_weights={tmp_path / 'w'}")).module().state_dict())

    for absent in ("0.weight", "2.weight"):
        torch.testing.assert_close(loaded({name: w for name, w in weights.items() if name != absent}), dict(weights))
    with pytest.raises(ConfigError, match=r"tied but unequal: .\.weight"):
        loaded(weights | {"2.weight": torch.zeros(6, 4)})
    with pytest.raises(ConfigError, match=r"missing: 0\.weight"):
        loaded({name: w for name, w in weights.items() if name not in ("0.weight", "2.weight")})


@pytest.mark.parametrize("more", ["engine=serial", "pack_size=2", pytest.param("nprocs=2", marks=pytest.mark.slow)])
def test_a_module_that_is_given_keeps_its_ties_and_is_left_alone(more, tmp_path):
    torch.manual_seed(0)
    model = EveryKind()
    before = copy.deepcopy(dict(model.state_dict()))
    words = f"{TRAINING} {more} device=cpu rounds=2 partition=natural data.test_fraction=0 run_dir={tmp_path / 'run'}"
    trained = simulator.run(words, model=model, data=tuple(ARRAYS.values())).model
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    torch.testing.assert_close(dict(trained.state_dict()), by_hand(model, 2))
    assert [type(layer) for layer in trained.modules()] == [type(layer) for layer in model.modules()]
    kinds = [
        ({name: p.requires_grad for name, p in each.named_parameters()}, dict(each.named_buffers()).keys())
        for each in (trained, model)
    ]
    assert kinds[0] == kinds[1]
    nn.init.zeros_(trained.inner[0].weight)
    assert not any(t.any() for t in (trained.inner[2].weight, trained.strided, trained.unsaved, trained.column))


def test_a_view_that_is_kept_with_its_gradient_can_be_copied():
    layer = nn.Linear(2, 3)
    layer.flipped = layer.weight.t()
    copied = tie(copy_of(layer))
    copied.flipped.sum().backward()
    assert (copied.weight.grad.unique().tolist(), layer.weight.grad) == ([1], None)


def test_a_plain_attribute_may_be_replaced_and_a_buffer_may_not():
    layer = nn.utils.spectral_norm(nn.Linear(6, 3)).eval()
    x = torch.randn(2, 6)
    assert torch.equal(tie(copy_of(layer))(x), layer(x))
    with pytest.raises(ConfigError, match="row shares memory with a parameter"):
        tie(EveryKind()).row = torch.zeros(6)


def of_slices(one, other, trains=True):
    module, memory = nn.Module(), torch.randn(4, 6)
    module.a, module.b = nn.Parameter(memory[one]), nn.Parameter(memory[other], trains)
    return module


@pytest.mark.parametrize("axes", [(), (slice(None),)], ids=["rows", "columns"])
def test_slices_need_nothing_unless_they_overlap(axes):
    assert not named_aliases(tie(of_slices((*axes, slice(2)), (*axes, slice(2, 4)))))
    for module in (of_slices((*axes, slice(3)), (*axes, slice(2, 4))), of_slices((*axes, slice(2)), ..., False)):
        with pytest.raises(ConfigError, match="model: a and b share memory, but no one trainable parameter"):
            tie(module)


def test_a_gradient_hook_is_not_dropped_in_silence():
    model = transposed()
    model[2].weight.register_hook(torch.zeros_like)
    with pytest.raises(ConfigError, match=r"0\.weight and 2\.weight share memory.*gradient hook"):
        tie(model)


def test_a_tie_that_narrowing_would_break_is_named(run, words):
    with pytest.raises(ConfigError, match=r"can't be narrowed.*2\.weight shares another weight's memory"):
        run(words(), "algorithm=heterofl algorithm.widths=[1,0.5] rounds=1")


@pytest.mark.parametrize("name", ["serial", "stacked", "centralized"])
def test_a_run_of_the_last_release_scores_and_resumes(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/tied", tmp_path / "stored"))
    result = Run(Path(name))
    rows = result.metrics
    assert main(["eval", name]) == 0
    loss = json.loads(capsys.readouterr().out)["test/loss"]
    # Its stacked engine trained the two apart.
    assert (loss == pytest.approx(rows[-1]["test/loss"], rel=1e-5)) == (name != "stacked")
    for rounds in (3, 5):
        assert main([f"run_dir={name}", "resume=true", f"rounds={rounds}"]) == 0
    assert (result.metrics[:2], len(result.metrics), is_tied(result.weights)) == (rows, 5, True)
    assert ("trained 2.weight apart" in result.log) == (name == "stacked")
    keys = safetensors.torch.load_file(result.path / "checkpoints/round-000005/server.safetensors")
    assert not [key for key in keys if "2.weight" in key]
