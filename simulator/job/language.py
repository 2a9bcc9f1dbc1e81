"""What start-up settles for a language model: whether its texts are packed, and how it answers."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from simulator.choices import Custom
from simulator.config.config import GROUPS, Config
from simulator.data.columns import columns_of
from simulator.data.federated import FederatedData
from simulator.data.tensors import Padded, Tensors, cloned, first_tensor
from simulator.errors import ConfigError, one_line
from simulator.job.outputs import ON_LOGITS
from simulator.models.language.answers import Answering
from simulator.models.networks.huggingface import Transformers
from simulator.models.outputs import first_of
from simulator.models.unpacking import unpacker_of
from simulator.notes import Notes
from simulator.tasks.next_token import NextToken
from simulator.tasks.text_scores import TEXT_SCORES

# With fewer parameters, a stack of padded clients is faster than one packed client at a time.
LEAST_TO_PACK = 2 * 10**6
ON_LAYERS = GROUPS["algorithm"]["splitfed"], GROUPS["algorithm"]["moon"]
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2, "4bit": 5e-2}


def check_texts(model: Transformers, data: FederatedData) -> None:
    """Refuse samples that are not token ids, or not the model's."""
    if not any(column.dtype.kind in "iu" and column.dtype != np.uint8 for column in columns_of(data.x).values()):
        raise ConfigError(f"model={model.name}: takes texts or token ids. For other samples, use model=custom")
    ragged = [leaf.shape[-1] for leaf in data.inputs.leaves if leaf.ragged] if data.inputs else []
    if (most := model.language.longest) and (longest := max(ragged or data.x.shape[1:2], default=0)) > most:
        raise ConfigError(f"{model.setting}: takes {most:,} tokens, and a sample has {longest:,}. Set data.length")


def with_packing(config: Config, module: nn.Module, data: FederatedData, x: Tensors, notes: Notes) -> Config:
    """If the texts are to be packed, `module` does that from now on. If the trial fails, it must be built anew."""
    model = config.model
    if not isinstance(model, Transformers) or model.packing is False:
        return config
    if model.packing == "auto" and sum(weight.numel() for weight in module.parameters()) < LEAST_TO_PACK:
        return config
    reason = _why_not(config, model, data) or _tried(replace(model, packs=True), module, x)
    if reason and model.packing is True:
        raise ConfigError(f"model.packing=true: {reason}. Use model.packing=auto")
    if reason and model.head == "CausalLM":
        notes.info(f"the texts are padded and not packed, since {reason}")
    return config if reason else replace(config, model=replace(model, packs=True))


def _why_not(config: Config, model: Transformers, data: FederatedData) -> str | None:
    if model.head != "CausalLM":
        return "the model is not a causal one"
    if config.engine in ("stacked", "lanes"):
        return f"engine={config.engine} needs steps of a few shapes"
    if data.inputs and (len(data.inputs.leaves) > 1 or data.inputs.collate):
        return "a sample has more than token ids"
    if model.attends_within(data.sample_shape[-1]):
        return "the model attends within a window that is shorter than some texts"
    is_users = isinstance(config.algorithm, Custom) and model.packing == "auto"
    if is_users or config.task.has_users_loss or isinstance(config.algorithm, ON_LOGITS + ON_LAYERS):
        return "the algorithm or the loss may need all of the model's outputs"
    return None


@torch.no_grad()
def _tried(model: Transformers, module: nn.Module, x: Tensors) -> str | None:
    """On texts that share a beginning and then differ, whatever the data is like."""
    unpacker, generator = unpacker_of(module), torch.Generator().manual_seed(0)
    assert unpacker is not None

    x = cloned(x)
    ids = first_tensor(x)
    ids.copy_(torch.randint(3, 40, ids.shape, generator=generator))[..., :2] = 5
    (texts,) = unpacker.leaves(x).values()
    assert isinstance(texts, Padded)
    padded = first_of(module.eval()(x))[texts.mask()].float()
    try:
        model.attach(module, unpacker)
        packed = module(x).tensor()[texts.mask()].float()
    except Exception as error:
        return f"the model fails on packed texts ({one_line(error)})"
    is_same = packed.shape == padded.shape and (packed - padded).norm() <= TOLERANCES[model.dtype] * padded.norm()
    return None if is_same else "that would change the model's output"


def with_answers(config: Config, module: nn.Module, data: FederatedData) -> Config:
    """Where `eval.metrics` scores generated answers."""
    if not (names := tuple(name for name in config.eval.metrics if name in TEXT_SCORES)):
        return config
    setting = f"eval.metrics={names[0]}"
    if not isinstance(config.task, NextToken) or not data.has_ragged_targets:
        raise ConfigError(f"{setting}: needs task=next_token, on prompts with their answers")
    (answering := answering_of(config, data.encoding, setting)).check(module, setting)
    return replace(config, task=replace(config.task, answering=answering, text_scores=names))


def answering_of(config: Config, encoding: dict[str, object], setting: str) -> Answering:
    language = config.model.language
    if not (tokenizer := getattr(config.data, "tokenizer", None) or (language and language.tokenizer)):
        raise ConfigError(f"{setting}: needs a tokenizer, as model=huggingface has")
    ends = encoding.get("ends", ())
    return Answering(str(tokenizer), tuple(ends), config.eval.answer_tokens)  # type: ignore[arg-type]
