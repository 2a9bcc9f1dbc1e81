"""PyTorch Geometric's graphs as samples, and as a model's batch. That package is imported only where they occur."""

from typing import Any

import torch
from torch import Tensor

from simulator.data.sources.tokens import NO_TOKEN
from simulator.errors import ConfigError

COLLATE = f"{__name__}.collate"
MASKS = {"train": "train_mask", "val": "val_mask", "test": "test_mask"}


def holds_graphs(dataset: Any) -> bool:
    first = dataset[0] if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset) else None
    return any(kind.__module__.startswith("torch_geometric.") for kind in type(first).__mro__)


class Graphs:
    """A data set of `Data` objects as one of dictionaries. With a `mask`, only the nodes that it marks have labels."""

    def __init__(self, dataset: Any, mask: str | None = None) -> None:
        if hasattr(dataset[0], "node_types"):
            raise ConfigError("holds HeteroData. Give each graph as a dictionary of tensors, with a data.collate")
        self._dataset, self._mask = dataset, mask
        self._rows = [row for row in range(len(dataset)) if mask is None or dataset[row][mask].any()]

    def splits(self) -> dict[str, "Graphs"]:
        """Graphs with a `train_mask` stand in every split, each time with the labels of other nodes."""
        masks = {split: mask for split, mask in MASKS.items() if mask in self._dataset[0]}
        found = {split: Graphs(self._dataset, mask) for split, mask in masks.items()}
        return {split: own for split, own in found.items() if len(own)} if "train" in found else {"train": self}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        graph = self._dataset[self._rows[number]]
        if graph.y is None:
            raise ConfigError("is a graph without a y")
        y = torch.as_tensor(graph.y)
        if self._mask:
            if y.is_floating_point() or y.shape != graph[self._mask].shape:
                raise ConfigError(f"has a {self._mask}, which needs a y with a class number for each node")
            y = y.masked_fill(~graph[self._mask].bool(), NO_TOKEN)
        elif y.shape[:1] == (1,) and not self._are_nodes_labelled():
            y = y[0]
        x = {key: own for key, own in graph if isinstance(own, Tensor) and key not in ("y", "client", *MASKS.values())}
        x = {"x": x.pop("x", torch.ones(graph.num_nodes, 1)), **x}
        return x, y, *([graph.client] if "client" in graph else [])

    def _are_nodes_labelled(self) -> bool:
        """A graph of one node doesn't tell."""
        larger = next((each for each in map(self._dataset.__getitem__, self._rows) if each.num_nodes > 1), None)
        return larger is not None and len(torch.atleast_1d(torch.as_tensor(larger.y))) > 1


def collate(samples: list[dict[str, Tensor]]) -> Any:
    from torch_geometric.data import Batch, Data

    return Batch.from_data_list([Data(**sample) for sample in samples])
