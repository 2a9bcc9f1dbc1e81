"""Fitting the scaling that `data.normalize` asks for."""

from dataclasses import replace

import numpy as np

from simulator.data.columns import Tree
from simulator.data.federated import FederatedData
from simulator.data.inputs import Inputs
from simulator.data.samples import Source
from simulator.data.scaling import Normalize, given_scaling, scaling_by_client, scaling_of
from simulator.errors import ConfigError, require


def scaled(data: FederatedData, source: Source, rows: np.ndarray, normalize: Normalize) -> FederatedData:
    """With the scaling that these training rows give."""
    if isinstance(normalize, tuple):
        is_array = source.numeric is None and not isinstance(data.x, Tree)
        require(
            is_array, "data.normalize", "[...]", "true or false, unless a sample is one array. A table has data.scaling"
        )
        return replace(data, scaling=given_scaling(data.x, normalize))  # type: ignore[arg-type]
    if source.task == "regression" and isinstance(data.target, np.ndarray):
        data = replace(data, target_scaling=scaling_of(data.target, rows, bool(normalize)))
    if normalize == "by_client":
        return _scaled_by_client(data, source)
    if isinstance(data.x, Tree):
        return replace(data, tree_scaling=Inputs.of(data.x).scalings(data.x, rows, bool(normalize)))
    return replace(data, scaling=scaling_of(data.x, rows, bool(normalize), source.numeric))


def _scaled_by_client(data: FederatedData, source: Source) -> FederatedData:
    if isinstance(data.x, Tree) or data.x.ndim != 2:
        raise ConfigError("data.normalize=by_client: is for a table's single rows, or other samples of one axis")
    if source.purpose.is_private:
        raise ConfigError("data.normalize=by_client: under privacy, the scaling can't be saved for each client")
    owner = np.zeros(len(data.y), int)
    owner[data.rows] = data.owners
    has_rows = np.append(np.diff(data.offsets) > 0, False)  # The last stands for nobody.
    if (
        len(data.server_rows)
        or (owner[data.rows] != data.owners).any()
        or not all(has_rows[split.owner].all() for split in data.held_out.values())
    ):
        raise ConfigError(
            "data.normalize=by_client: each sample must belong to one client that has training rows, and some here "
            "are the server's, several clients', or of a client without any. Say data.normalize=true"
        )
    scaling = scaling_by_client(data.x, np.split(data.rows, data.offsets[1:-1]), source.numeric)
    return replace(data, client_scaling=scaling, scaled_as=owner)
