"""LoRA with unlike ranks. Client 0 trains to B = (2, 0) and A = (1, 0), and client 1 to B = I and A = diag(4, 2)."""

import nets
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import after, custom, engines

from simulator.algorithms.lora_ranks import low_rank_basis
from simulator.errors import ConfigError
from simulator.federation.pack import Pack

A, B, BASE = "a.lora_A.default.weight", "a.lora_B.default.weight", "a.base_layer.weight"
TRAINED = {
    A: torch.tensor([[[1.0, 0], [0, 0]], [[4, 0], [0, 2]]]),
    B: torch.tensor([[[2.0, 0], [0, 0]], [[1, 0], [0, 1]]]),
}
ADAPTED = custom("Adapted +model.inputs=6 +model.classes=3")


class TwoByTwo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nets.LowRank(2, 2)
        self.a.scaling["default"] = 1.0

    def forward(self, x):
        return self.a(x)


@pytest.fixture
def worked(npz, monkeypatch):
    """The state after some rounds of training as above, and the product that each client began the last with."""
    data, starts = npz(x=np.eye(2), y=[0, 1], client=[0, 1]), {}

    def fit(pack, weights, **_):
        products = pack.expand({name: weights[name] for name in (A, B)})
        factors = weights.get("lora_factor", torch.ones(len(pack.clients)))
        starts.update(zip(pack.clients.tolist(), factors[:, None, None] * products[B] @ products[A], strict=True))
        return {name: stack[pack.clients].clone() for name, stack in TRAINED.items()}

    monkeypatch.setattr(Pack, "fit", fit)
    model = f"model=custom model._target_={__name__}.TwoByTwo algorithm.ranks=[1,2]"
    return lambda overrides, rounds=1: (after(rounds, f"{data} {overrides} {model}")[1], starts)


def assert_diagonal(matrix, *entries):
    torch.testing.assert_close(matrix, torch.diag(torch.tensor(entries).float()), atol=2e-6, rtol=0)


@pytest.mark.parametrize(("weighting", "product"), [("samples", (3.75, 0.5)), ("norms", (4.022542, 0.954915))])
def test_hetlora_averages_the_padded_factors(worked, weighting, product):
    model = worked(f"algorithm=hetlora algorithm.weighting={weighting}")[0]["model"]
    assert_diagonal(model[B] @ model[A], *product)


@pytest.mark.parametrize(("scale", "gain"), [("same", (3, 1)), ("by_rank", (4, 1))])
def test_flora_merges_the_mean_product_and_starts_afresh(worked, scale, gain):
    first = worked("algorithm=flora", 0)[0]["frozen weights"][BASE]
    state, starts = worked(f"algorithm=flora algorithm.scale={scale}", 2)
    assert_diagonal((state["frozen weights"][BASE] - first) / 2, *gain)
    assert not any(each.any() for each in (state["model"][B], *starts.values()))


@pytest.mark.parametrize(("scale", "largest"), [("same", 3), ("by_rank", 4)])
def test_flexlora_gives_each_client_the_best_approximation_of_its_rank(worked, scale, largest):
    state, starts = worked(f"algorithm=flexlora algorithm.scale={scale}", 2)
    assert_diagonal(state["model"][A], 1, 1)
    assert_diagonal(starts[0], largest, 0)
    assert_diagonal(starts[1], largest, 1)


def test_the_servers_optimiser_steps_on_the_products(worked):
    model = worked("algorithm=flexlora algorithm.scale=same server.lr=0.5", 2)[0]["model"]
    assert_diagonal(model[B] @ model[A], 0.75 * 3, 0.75)


def test_a_low_rank_basis_is_exact_or_none():
    torch.manual_seed(0)
    matrix = torch.randn(40, 3) @ torch.randn(3, 30)
    basis = low_rank_basis(matrix, 3)
    torch.testing.assert_close(basis @ basis.T @ matrix, matrix, atol=1e-4, rtol=0)
    assert low_rank_basis(matrix + 1e-3 * torch.randn(40, 30), 3) is None


@pytest.fixture
def rows(npz):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(24, 6)).astype("f"), np.arange(24) % 3
    return npz(x=x, y=y, client=np.arange(24) // 8), torch.from_numpy(x), torch.from_numpy(y)


@engines
def test_a_client_trains_as_an_adapter_of_its_own_rank_and_scale_would(run, rows, engine):
    (data, x, y), steps = rows, "local.epochs=3 local.optimizer=adam local.lr=0.05 local.weight_decay=0.1"
    common = data, ADAPTED, engine, steps, "algorithm=flora algorithm.ranks=[1,2] algorithm.scale=by_rank"
    first, gain = run(*common, "rounds=0").weights, 0
    for client, rank in enumerate((1, 2, 1)):
        (model := nets.Adapted()).load_state_dict(first)
        a, b = model.get_parameter(A), model.get_parameter(B)
        a.data, b.data, model.a.scaling["default"] = a.data[:rank], b.data[:, :rank], 4 / rank
        optimizer, own = (
            torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05, weight_decay=0.1),
            slice(8 * client, 8 * client + 8),
        )
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(x[own]), y[own]).backward()
            optimizer.step()
        gain += 4 / rank * b.detach() @ a.detach() / 3
    found = run(*common, "rounds=1")
    torch.testing.assert_close(found.weights[BASE] - first[BASE], gain, atol=1e-5, rtol=0)
    others = sum(w.numel() for name, w in first.items() if not name.startswith("a."))
    assert found.summary["bytes/up"] == 4 * (4 * (6 + 8) + 3 * others)


def test_with_equal_ranks_they_are_the_simpler_methods(run, rows):
    def weights(overrides):
        return run(rows[0], ADAPTED, "local.epochs=3 local.lr=0.5 engine=serial", overrides).weights

    torch.testing.assert_close(
        weights("algorithm=hetlora algorithm.weighting=samples rounds=2"), weights("rounds=2"), atol=0, rtol=0
    )
    stacked, exact = weights("algorithm=flora rounds=1"), weights("algorithm=fedex_lora rounds=1")
    torch.testing.assert_close(stacked[BASE], exact[BASE] + 2 * exact[B] @ exact[A], atol=1e-6, rtol=0)


@engines
def test_hetlora_drops_a_tail_that_its_penalty_has_shrunk(run, npz, tmp_path, engine):
    """The samples are 0, so only the penalty has a gradient."""
    first = TwoByTwo().state_dict() | {A: torch.diag(torch.tensor([4.0, 2])), B: torch.diag(torch.tensor([1.0, 3]))}
    safetensors.torch.save_file(first, tmp_path / "first.safetensors")
    data, model = npz(x=np.zeros((2, 2)), y=[0, 1], client=[0, 1]), f"model=custom model._target_={__name__}.TwoByTwo"
    common = data, model, engine, f"init_weights={tmp_path}/first.safetensors algorithm=hetlora algorithm.gamma=0.5"
    kept, pruned = (run(*common, f"rounds=2 local.lr=1 algorithm.penalty={penalty}") for penalty in (0, 0.1))
    assert_diagonal(kept.weights[B] @ kept.weights[A], 4, 6)
    assert_diagonal(pruned.weights[B] @ pruned.weights[A], 4, 0)
    assert [(each.summary["bytes/down"], each.summary["bytes/up"]) for each in (kept, pruned)] == [(128, 128), (96, 64)]
    assert pruned.metrics[0]["train/loss"] - kept.metrics[0]["train/loss"] == pytest.approx(0.1 * 2 * 3)


@pytest.mark.parametrize("name", ["flora", "flexlora"])
def test_privacy_clips_the_products_and_adds_noise_to_them(rows, name):
    def product(more):
        private = f"algorithm={name} privacy=gaussian data.public=true privacy.clip=0.01 local.lr=1 {more}"
        before, state = (after(n, f"{rows[0]} {ADAPTED} {private}")[1] for n in (0, 1))
        if name == "flora":
            return state["frozen weights"][BASE] - before["frozen weights"][BASE]
        return 2 * state["model"][B] @ state["model"][A]

    assert 0 < product("privacy.noise_multiplier=1e-6").norm() <= 0.01
    assert 0.5 < product("privacy.noise_multiplier=300").square().mean().sqrt() < 1.5


def test_fedsa_lora_shares_a_alone(run, rows, npz):
    first = run(rows[0], ADAPTED, "rounds=0").weights
    found = run(rows[0], ADAPTED, "algorithm=fedsa_lora rounds=1")
    assert found.summary["bytes/up"] == 3 * 4 * 2 * 6
    assert all(torch.equal(own[A], first[A]) and own[B].any() for own in found.personal.values())
    one = npz(x=rows[1], y=rows[2], client=np.zeros(24, int)), ADAPTED, "rounds=3"
    torch.testing.assert_close(run(*one, "algorithm=fedsa_lora").personal, run(*one, "algorithm=local").personal)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=hetlora privacy=gaussian privacy.epsilon=1", "unless algorithm.weighting=samples"),
        ("algorithm=flora algorithm.ranks=[1,2] privacy=dp_sgd", "to stay 0"),
        ("algorithm=flexlora compression=topk", "at its own rank"),
    ],
)
def test_a_combination_without_meaning_is_refused(rows, overrides, message):
    with pytest.raises(ConfigError, match=message):
        after(0, f"{rows[0]} {ADAPTED} data.public=true {overrides}")
