"""A finished run's model, applied to raw rows, pictures or texts. It needs the run's folder, and not its data."""

import sys
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator.config.config import Config
from simulator.data.description import Description
from simulator.data.federated import BY_CLIENT, FederatedData
from simulator.data.files.decoding import read_text
from simulator.data.inputs import Inputs, Leaf
from simulator.data.sources.chat_forms import conversation_of
from simulator.data.sources.conversations import Template, without_middle
from simulator.data.sources.instructions import Dialogues
from simulator.data.sources.raw import features_of
from simulator.data.tables.records import MOST_BYTES, SUFFIXES, read_records
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError
from simulator.job.data import reader_of
from simulator.job.language import answering_of
from simulator.job.model import build_model, model_to_predict
from simulator.job.prepare import trained_of
from simulator.job.resume import PreviousRun, continued_identity
from simulator.models import building
from simulator.models.weight_files import read_weights
from simulator.notes import Notes, some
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
    config = replace(config, model=config.model.located("cpu").for_task(task.takes))
    if isinstance(reader := reader_of(config), Dialogues):
        return _answers(config, reader, run, description, rows, client, notes)
    if by_client := (description.scaling or {}).get(BY_CLIENT):
        if client is None or str(client) not in by_client:
            raise ConfigError(
                f"{run.path}: has a scaling for each client. Name one of {some(list(by_client))}, as in --client ID"
            )
        description = replace(description, scaling=(description.scaling or {}) | by_client[str(client)])
        client = client if (run.path / folder.PERSONAL).exists() else None
    x, names, last = features_of(rows, reader, description.encoding, description.sample, notes)
    data = _as_data(x, description)
    module = model_to_predict(config, data, run)
    size = int(np.clip(VALUES_A_BATCH // np.prod(x.shape[1:]), 1, LARGEST_BATCH))
    loader = Loader(data, torch.device("cpu"))
    _load(module, run.path, client, notes)
    with torch.no_grad():
        batches = (batch for batch, _ in loader.chunks(data.rows, size))
        outputs = [
            _output(module, batch, task.name, None if last is None else last[start : start + size])
            for start, batch in zip(range(0, len(x), size), batches, strict=True)
        ]
    return _decoded(torch.cat(outputs), task.name, data, description)._replace(names=names)


def _answers(
    config: Config,
    reader: Dialogues,
    run: PreviousRun,
    description: Description,
    rows: Any,
    client: object,
    notes: Notes,
) -> Predictions:
    """`rows` are a prompt, several, or a file of them. Each may also be a record or a list of messages."""
    language = config.model.language
    template = Template(str(reader.tokenizer), reader.template, bool(language and language.start is not None))
    if isinstance(rows, Path) and rows.suffix.lower() in SUFFIXES:
        asked = [reader.conversation(*each, is_asked=True) for each in read_records(rows)]
    else:
        rows = list(filter(str.strip, read_text(rows, MOST_BYTES).split("\n"))) if isinstance(rows, Path) else rows
        asked = [
            reader.conversation(f"prompt {number}", row, True)
            if isinstance(row, Mapping)
            else conversation_of({"prompt": row}, (), None, True)
            for number, row in enumerate([rows] if isinstance(rows, str | Mapping) else rows, 1)
        ]
    room = (language and language.longest) or sys.maxsize
    texts = template.tokens([["".join(template.texts(own.messages))] for own in asked])
    prompts = [
        without_middle(own, reader.length or max(room - config.eval.answer_tokens, room // 2)) for (own,) in texts
    ]
    module = building.unwrapped(build_model(config, _as_data(np.zeros((1, 1), int), description, False), 0))
    (answering := answering_of(config, description.encoding, "predict")).check(module, "predict")
    _load(module, run.path, client, notes)
    batches = (
        prompts[start : start + config.local.batch_size] for start in range(0, len(prompts), config.local.batch_size)
    )
    answers = [answering.text(own) for batch in batches for own in answering.answers(module, batch)]
    return Predictions(np.array(answers, object), None, [], None)


def _load(module: nn.Module, run: Path, client: object, notes: Notes) -> None:
    weights = _weights(run, building.saved_state(module).keys(), client, notes)
    building.fill(building.saved_state(module.eval(), weights), weights, str(run / folder.MODEL))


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


def _as_data(x: Any, description: Description, is_named: bool = True) -> FederatedData:
    sample, numbers = description.sample, np.arange(len(x))
    data = FederatedData(
        x, 0 * numbers, numbers, np.array([0, len(x)]), {}, np.array(description.classes), numbers[:1], None
    )
    inputs = Inputs((Leaf(tuple(sample["argument"]), (), "float"),)) if sample["argument"] and is_named else None
    facts = {key: sample[key] for key in ("outputs", "keep_integers", "has_gaps", "padding")}
    return replace(
        data.with_scaling(description.scaling, "the model"), inputs=inputs, encoding=description.encoding, **facts
    )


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
