"""What a trained model needs of its data: the scaling, the encoding and the classes. Its file carries them."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from simulator.data.checks.spellings import matched
from simulator.data.federated import FederatedData
from simulator.data.samples import Source
from simulator.errors import ConfigError
from simulator.notes import some

KEY = "fedstack"
"""In a safetensors file's metadata."""


@dataclass(frozen=True)
class Description:
    scaling: dict[str, Any] | None
    encoding: dict[str, Any]
    classes: list[Any]
    """The label of each class, if there are any."""
    sample: dict[str, Any]
    """What else it takes to build the model and to feed it. Empty for a run of a version before 0.3."""

    @classmethod
    def of(cls, data: FederatedData) -> "Description":
        sample = {"shape": list(data.x.shape[1:]), "dtype": str(data.x.dtype), "outputs": data.outputs}
        sample |= {"keep_integers": data.keep_integers, "has_gaps": data.has_gaps, "padding": data.padding}
        sample["argument"] = list(data.inputs.leaves[0].path) if data.inputs else []
        return cls(data.plain_scaling(), data.encoding, data.class_names, sample)

    def text(self) -> str:
        return json.dumps(asdict(self))


def with_classes(source: Source, classes: list[Any], owner: str) -> Source:
    """The source with these classes, whichever of them it has samples of. `owner` says whose they are."""
    own, lacking = source.class_labels(), [] if source.unlabelled is None else [source.unlabelled]
    classes = [*lacking, *(label for label in classes if str(label) != str(source.unlabelled))]
    if (places := places_among(own, classes)).min() < 0:
        others = some([repr(label) for label in own[places < 0].tolist()])
        raise ConfigError(f"the data has the label {others}, but {owner} has only {some(list(map(repr, classes)))}")
    are_numbers = all(isinstance(label, int) for label in classes)
    labels = np.array(classes if are_numbers else list(map(str, classes)))
    splits = {name: replace(s, y=labels[places][np.searchsorted(own, s.y)]) for name, s in source.splits.items()}
    return replace(source, splits=splits, labels=np.unique(labels), unlabelled=labels[0].item() if lacking else None)


def places_among(labels: np.ndarray, classes: list[Any]) -> np.ndarray:
    """Each label's place among the classes, or -1."""
    return matched(list(map(str, labels.tolist())), list(map(str, classes)))
