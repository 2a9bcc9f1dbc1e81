"""The user's own partition: the public class, and the choice `partition=custom` that divides the samples with it."""

import numpy as np
from torch import Tensor

from simulator.choices import option
from simulator.custom import CustomComponent, seed_from
from simulator.data.columns import Stored, Tree
from simulator.data.lazy import Features
from simulator.data.partitions.partition import Counted, check_clients
from simulator.data.samples import Samples
from simulator.errors import ConfigError


class Partition:
    """A way of your own to divide the training samples among the clients."""

    def assign(self, x: Features, y: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        """The client [N] of each sample, from 0 to `clients` - 1.

        `x` [N, ...] is as it was read, and `y` [N] holds class numbers or targets. Both are read-only.
        Samples of several tensors, or of unequal size, come as a list.
        """
        raise NotImplementedError


@option("partition=custom")
class CustomPartition(CustomComponent, Counted):
    group, base, required = "partition", Partition, ("assign",)

    def divide(self, train: Samples, rng: np.random.Generator) -> np.ndarray:
        check_clients(self.clients, len(train.y))
        x, y = _read_only(train.x), _read_only(train.y if train.target is None else train.target)
        found = self.call("assign", seed_from(rng), x, y, self.clients, rng)
        is_listed = isinstance(found, Tensor) or (isinstance(found, list) and all(np.ndim(k) == 0 for k in found))
        owners = np.asarray(found) if is_listed else found
        if not isinstance(owners, np.ndarray) or owners.dtype.kind not in "iub" or owners.shape != train.y.shape:
            raise self.misfit("assign", f"a client's number for each of the {len(train.y):,} samples", owners)
        if len(outside := owners[(owners < 0) | (owners >= self.clients)]):
            raise ConfigError(
                f"{self.setting}: assign gave a sample to client {outside[0]}, "
                f"but partition.clients={self.clients} numbers them from 0 to {self.clients - 1}"
            )
        return owners.astype(np.int64)


def _read_only(values: Stored) -> Features | list[object]:
    if isinstance(values, Tree):
        return list(Tree({path: _read_only(own) for path, own in values.columns.items()}))  # type: ignore[misc, arg-type]
    if isinstance(values, np.ndarray):
        values = values.view()
        values.flags.writeable = False
    return values
