"""A FedAvg round as one compiled JAX program: `vmap` over the clients, `scan` over their steps.

The data stays on the device, and the host only draws the cohort. Every client takes as many steps as the largest, with
the samples that it lacks masked. It runs as: rival_jax.py ASSIGNMENT.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from gate import Gate
from jax import Array, lax
from jax_networks import FULL, NETWORKS, Network, Weights
from workloads import LR, Assignment


def batches(starts: Array, sizes: Array, key: Array, steps: int, batch: int) -> tuple[Array, Array]:
    """Each client's shuffled rows [clients, steps, batch], and which of them are real. The padding comes last."""
    real = jnp.arange(steps * batch) < sizes[:, None]
    order = jnp.argsort(jnp.where(real, jax.random.uniform(key, real.shape), 2), axis=1)
    rows = starts[:, None] + jnp.where(real, order, 0)
    return rows.reshape(-1, steps, batch), real.reshape(-1, steps, batch)


def train(
    network: Network, weights: Weights, x: Array, y: Array, rows: Array, real: Array, keys: Array | None
) -> Weights:
    """The clients' mean weights by samples held, after one epoch each. `keys` [clients, steps] are for dropout."""

    def loss(own: Weights, rows: Array, real: Array, key: Array | None) -> Array:
        scores = jax.nn.log_softmax(network(own, x[rows], key))
        losses = -(scores * jax.nn.one_hot(y[rows], scores.shape[1], dtype=scores.dtype)).sum(1)
        return (losses * real).sum() / jnp.maximum(real.sum(), 1)

    def step(own: Weights, given: tuple[Array, Array, Array | None]) -> tuple[Weights, None]:
        return jax.tree.map(lambda weight, slope: weight - LR * slope, own, jax.grad(loss)(own, *given)), None

    trained = jax.vmap(lambda *given: lax.scan(step, weights, given)[0])(rows, real, keys)
    shares = real.sum((1, 2)) / real.sum()
    return jax.tree.map(lambda stack: jnp.tensordot(shares, stack, 1, precision=FULL), trained)


def main() -> None:
    assignment = Assignment.given()
    assert assignment.turn
    network, arrays = NETWORKS[assignment.network], dict(np.load(assignment.data))
    weights = jax.device_put(assignment.first_weights())
    sizes = np.bincount(arrays["client"])
    data = jax.device_put((arrays["x"], arrays["y"], sizes.cumsum() - sizes, sizes))
    steps = -(-int(sizes.max()) // assignment.batch)

    @functools.partial(jax.jit, donate_argnums=0)
    def one_round(weights: Weights, key: Array, cohort: Array, data: tuple[Array, ...]) -> tuple[Weights, Array]:
        x, y, starts, sizes = data
        key, shuffling, dropping = jax.random.split(key, 3)
        rows, real = batches(starts[cohort], sizes[cohort], shuffling, steps, assignment.batch)
        return train(network, weights, x, y, rows, real, jax.random.split(dropping, rows.shape[:2])), key

    def settle() -> dict[str, float]:
        jax.block_until_ready(weights)
        found = jax.devices()[0].memory_stats() or {}
        kinds = {"peak used": "peak_bytes_in_use", "peak reserved": "peak_pool_bytes"}
        return {kind: found[name] / 1e6 for kind, name in kinds.items() if name in found}

    gate, key, rng = Gate(assignment.turn, settle), jax.random.key(0), np.random.default_rng(0)
    for _ in range(assignment.rounds):
        cohort = rng.choice(len(sizes), assignment.cohort, replace=False).astype(np.int32)
        weights, key = one_round(weights, key, cohort, data)
        gate.round_ended()
    guesses = np.asarray(jax.jit(network)(weights, arrays["x_test"], None)).argmax(1)
    print(f"finished: test/accuracy {np.mean(guesses == arrays['y_test']):.4f}", flush=True)


if __name__ == "__main__":
    main()
