"""A finished run's model, applied to raw rows, pictures or texts. It needs the run's folder, and not its data."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator.config.config import Config
from simulator.data.description import Description
from simulator.data.federated import FederatedData
from simulator.data.inputs import Inputs, Leaf
from simulator.data.sources.raw import features_of
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError
from simulator.job.model import model_to_predict
from simulator.job.prepare import trained_of
from simulator.job.resume import PreviousRun, continued_identity
from simulator.models import building
from simulator.models.weight_files import read_weights
from simulator.notes import Notes
from simulator.runs import folder
from simulator.runs.personal import file_of

VALUES_A_BATCH, LARGEST_BATCH = 2**18, 256
NAMED = ("characters", "words", "grey levels")
"""The entries of an encoding that name a model's outputs."""


class Predictions(NamedTuple):
    values: np.ndarray
    """For each sample, its label, numbers, flags, mask or next token."""
    probabilities: np.ndarray | None
    """[N, classes], where there are classes."""
    classes: list[Any]
    names: list[str] | None
    """Of the samples, if they are files."""


def predict(config: Config, run: PreviousRun, rows: Any, client: object, notes: Notes) -> Predictions:
    """By the global model, or by that of a `client`."""
    task = config.task
    if task.views or task.name == "text_detection":
        command = "probe" if task.views else "detect"
        raise ConfigError(f"{run.path}: was trained for {task.name}, which predicts no labels. Try fedstack {command}")
    continued_identity(config, run, notes)
    description = trained_of(run).description
    x, names, last = features_of(rows, config.data, description.encoding, description.sample, notes)
    data = _as_data(x, description)
    module = model_to_predict(config, data, run)
    size = int(np.clip(VALUES_A_BATCH // np.prod(x.shape[1:]), 1, LARGEST_BATCH))
    loader = Loader(data, torch.device("cpu"))
    wanted = module.state_dict(keep_vars=True)
    building.fill(wanted, _weights(run.path, wanted.keys(), client, notes), str(run.path / folder.MODEL))
    module.eval()
    with torch.no_grad():
        batches = (batch for batch, _ in loader.chunks(data.rows, size))
        outputs = [
            _output(module, batch, task.name, None if last is None else last[start : start + size])
            for start, batch in zip(range(0, len(x), size), batches, strict=True)
        ]
    return _decoded(torch.cat(outputs), task.name, data, description)._replace(names=names)


def _weights(run: Path, names: Set[str], client: object, notes: Notes) -> dict[str, Tensor]:
    shared, personal = run / folder.MODEL, run / folder.PERSONAL
    if not (shared.exists() or personal.exists()):
        raise ConfigError(f"{run}: has no saved model, since it has not finished. Resume it first")
    whole = read_weights(str(shared), str(shared)) if shared.exists() else {}
    # A server that trains a model of its own saves that one, which takes no raw samples.
    whole = whole if whole.keys() >= names else {}
    if client is not None:
        if not (own := file_of(personal, client)).exists():
            raise ConfigError(f"{run}: has no model of the client {client}")
        return whole | read_weights(str(own), str(own))
    if not whole and personal.exists():
        raise ConfigError(f"{run}: has a model for each client, and none for all. Name one, as in --client ID")
    if personal.exists():
        notes.info("this is the global model; --client ID takes a client's own")
    return whole


def _as_data(x: Any, description: Description) -> FederatedData:
    sample, numbers = description.sample, np.arange(len(x))
    data = FederatedData(
        x, 0 * numbers, numbers, np.array([0, len(x)]), {}, np.array(description.classes), numbers[:1], None
    )
    inputs = Inputs((Leaf(tuple(sample["argument"]), (), "float"),)) if sample["argument"] else None
    facts = {key: sample[key] for key in ("outputs", "keep_integers", "has_gaps", "padding")}
    return replace(data.with_scaling(description.scaling, "the model"), inputs=inputs, **facts)


def _output(module: nn.Module, x: Tensor, task: str, last: np.ndarray | None) -> Tensor:
    """Reduced at once where it is large: to a mask, or to the token after each text's `last` one."""
    output = module(x)
    if not isinstance(output, Tensor):
        raise ConfigError(f"model: returns a {type(output).__name__}, and predictions must be one tensor")
    if task == "segmentation":
        return output.argmax(1) if output.dim() > 3 and output.shape[1] > 1 else (output > 0).long().flatten(0, -3)
    if task == "next_token":
        places = torch.full((len(x),), -1) if last is None else torch.from_numpy(last)
        return (output[torch.arange(len(x)), places] if output.dim() == 3 else output).argmax(-1)
    return output.float()


def _decoded(output: Tensor, task: str, data: FederatedData, description: Description) -> Predictions:
    """In the user's own names and units."""
    values, classes = output.numpy(), description.classes
    if task in ("classification", "binary"):
        logits = torch.stack([0 * output.flatten(), output.flatten()], 1) if task == "binary" else output
        chances = logits[:, : len(classes)].softmax(1).numpy()
        return Predictions(data.labels[chances.argmax(1)], chances, classes, None)
    if task == "multi_label":
        return Predictions((values > 0).astype(int), output.sigmoid().numpy(), list(range(values.shape[1])), None)
    if task == "regression":
        shift, divisor = data.target_scaling or (0, 1)
        values = values.reshape(len(values), -1) * divisor + shift
        values = values[:, 0] if values.shape[1] == 1 else values
    elif vocabulary := next((description.encoding[key] for key in NAMED if key in description.encoding), None):
        values = np.array(vocabulary)[values] if task in ("next_token", "segmentation") else values
    return Predictions(values, None, [], None)
