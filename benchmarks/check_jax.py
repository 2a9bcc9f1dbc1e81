"""Whether the JAX rival computes what torch does: each model's output, and a round of unequal clients.

It runs on the CPU in float64, without dropout, so that only rounding may differ.
"""

import copy
import functools
import sys

import jax
import networks
import numpy as np
import rival_jax
import torch
import torch.nn.functional as F
from jax_networks import NETWORKS
from workloads import GPU_WORKLOADS, LR, GpuWorkload

TOLERANCE = 1e-6


def errors(workload: GpuWorkload) -> tuple[float, float]:
    """The relative errors of the output and of a round's update."""
    torch.manual_seed(0)
    module, network = getattr(networks, workload.network)().double().eval(), NETWORKS[workload.network]
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    arrays = workload.arrays()
    x, y = torch.from_numpy(arrays["x"]).double(), torch.from_numpy(arrays["y"])
    sizes = np.array(workload.sizes[: workload.cohort])
    starts, steps = sizes.cumsum() - sizes, -(-int(sizes.max()) // workload.batch)
    rows, real = map(np.array, rival_jax.batches(starts, sizes, jax.random.key(0), steps, workload.batch))

    update = dict.fromkeys(weights, 0.0)
    for client, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        order = rows[client][real[client]]
        assert sorted(order) == list(range(start, start + size))
        own = copy.deepcopy(module)
        optimizer = torch.optim.SGD(own.parameters(), LR)
        for batch in torch.from_numpy(order).split(workload.batch):
            optimizer.zero_grad()
            F.cross_entropy(own(x[batch]), y[batch]).backward()
            optimizer.step()
        for name, tensor in own.state_dict().items():
            update[name] += (tensor.numpy() - weights[name]) * size / sizes.sum()

    trained = jax.jit(functools.partial(rival_jax.train, network))(weights, x.numpy(), y.numpy(), rows, real, None)
    output = jax.jit(network)(weights, x[:4].numpy(), None)
    return (
        _error(output, module(x[:4]).detach().numpy()),
        max(_error(trained[name] - weights[name], update[name]) for name in weights),
    )


def _error(found: jax.Array, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted))


def main() -> int:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    agrees = True
    for name in sys.argv[1:] or GPU_WORKLOADS:
        output, update = errors(GPU_WORKLOADS[name].small())
        print(f"{name:8}the output differs by {output:.1e}, and the update by {update:.1e}", flush=True)
        agrees &= output < TOLERANCE and update < TOLERANCE
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
