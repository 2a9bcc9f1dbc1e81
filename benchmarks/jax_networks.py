"""The models of networks.py in JAX, on the same named weights. check_jax.py compares the two.

Precision follows torch's defaults: full fp32 in matrix products, and TF32 allowed where torch calls cuDNN, which is in
convolutions and the LSTM. A model gets a key for its dropout, or None when it is evaluated.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import relu, sigmoid

Weights = dict[str, Array]
Network = Callable[[Weights, Array, Array | None], Array]
FULL, TF32_ALLOWED = lax.Precision.HIGHEST, lax.Precision.DEFAULT


def dense(weights: Weights, name: str, x: Array) -> Array:
    return jnp.matmul(x.reshape(len(x), -1), weights[f"{name}.weight"].T, precision=FULL) + weights[f"{name}.bias"]


def convolve(weights: Weights, name: str, x: Array, stride: int = 1, padding: int = 0) -> Array:
    kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    y = lax.conv_general_dilated(x, kernel, (stride, stride), [(padding, padding)] * 2, precision=TF32_ALLOWED)
    return y if bias is None else y + bias[:, None, None]


def pool(x: Array) -> Array:
    samples, channels, height, width = x.shape
    return x.reshape(samples, channels, height // 2, 2, width // 2, 2).max((3, 5))


def group_norm(weights: Weights, name: str, x: Array) -> Array:
    groups = x.reshape(len(x), 2, -1)
    groups = (groups - groups.mean(2, keepdims=True)) * lax.rsqrt(groups.var(2, keepdims=True) + 1e-5)
    return groups.reshape(x.shape) * weights[f"{name}.weight"][:, None, None] + weights[f"{name}.bias"][:, None, None]


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    return x if key is None else jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def lstm_layer(weights: Weights, layer: int, x: Array) -> Array:
    """[time, batch, features] to [time, batch, hidden]."""
    inward, recurrent, *biases = (
        weights[f"lstm.{name}_l{layer}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )

    def step(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        admit, keep, new, show = jnp.split(given + jnp.matmul(hidden, recurrent.T, precision=TF32_ALLOWED), 4, axis=1)
        cell = sigmoid(keep) * cell + sigmoid(admit) * jnp.tanh(new)
        hidden = sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((x.shape[1], recurrent.shape[1]), x.dtype)
    return lax.scan(step, (zeros, zeros), jnp.matmul(x, inward.T, precision=TF32_ALLOWED) + sum(biases), unroll=8)[1]


def mlp(weights: Weights, x: Array, key: Array | None) -> Array:
    return dense(weights, "out", relu(dense(weights, "hidden", x)))


def lenet(weights: Weights, x: Array, key: Array | None, padding: int) -> Array:
    x = pool(relu(convolve(weights, "conv1", x, padding=padding)))
    x = pool(relu(convolve(weights, "conv2", x)))
    return dense(weights, "fc3", relu(dense(weights, "fc2", relu(dense(weights, "fc1", x)))))


def two_convolutions(weights: Weights, x: Array, key: Array | None) -> Array:
    first, second = (None, None) if key is None else jax.random.split(key)
    x = pool(relu(convolve(weights, "conv2", relu(convolve(weights, "conv1", x)))))
    x = relu(dense(weights, "hidden", dropout(x, 0.25, first)))
    return dense(weights, "out", dropout(x, 0.5, second))


def char_lstm(weights: Weights, x: Array, key: Array | None) -> Array:
    embedded = weights["embedding.weight"][x.T.astype(jnp.int32)]
    return dense(weights, "out", lstm_layer(weights, 1, lstm_layer(weights, 0, embedded))[-1])


def resnet18(weights: Weights, x: Array, key: Array | None) -> Array:
    def normed(convolution: str, norm: str, x: Array, stride: int = 1, padding: int = 1) -> Array:
        return group_norm(weights, norm, convolve(weights, convolution, x, stride, padding))

    x = relu(normed("conv", "norm", x))
    for block in (f"blocks.{number}" for number in range(8)):
        narrows = f"{block}.shortcut.0.weight" in weights
        inner = relu(normed(f"{block}.conv1", f"{block}.norm1", x, stride=2 if narrows else 1))
        shortcut = normed(f"{block}.shortcut.0", f"{block}.shortcut.1", x, stride=2, padding=0) if narrows else x
        x = relu(normed(f"{block}.conv2", f"{block}.norm2", inner) + shortcut)
    return dense(weights, "out", x.mean((2, 3)))


NETWORKS: dict[str, Network] = {
    "Mlp": mlp,
    "LeNet": functools.partial(lenet, padding=2),
    "ColourLeNet": functools.partial(lenet, padding=0),
    "TwoConvolutions": two_convolutions,
    "CharLstm": char_lstm,
    "ResNet18": resnet18,
}
