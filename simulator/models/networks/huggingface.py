"""A language model of `transformers`, with LoRA adapters of `peft` if wanted. The task decides which head it gets."""

import functools
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from simulator.choices import Count, Fraction, Positive, Reasons, derived, option
from simulator.data.samples import Language
from simulator.data.tensors import Padded, Tensors
from simulator.errors import ConfigError, needs_extra, refusing, require
from simulator.models.architecture import Architecture
from simulator.models.building import mark_published
from simulator.models.language import published
from simulator.models.language.packing import Packed
from simulator.models.unpacking import Unpacker, replace_forward
from simulator.torch_internals import tree_map

HEADS = {"next_token": "CausalLM", "tagging": "TokenClassification"}
PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM", "TokenClassification": "TOKEN_CLS"}
# The keys of a model's config that limit how far back a token attends. Packing doesn't heed them.
WINDOWS = "sliding_window", "attention_chunk_size", "window_size"
TRIAL_TOKENS = 8


@dataclass(frozen=True)
class Lora:
    rank: Count | None
    alpha: Positive | None
    dropout: Fraction
    targets: tuple[str, ...] | Literal["auto", "all"]


@dataclass(frozen=True)
class Transformers(Architecture):
    lora: Lora
    dtype: Literal["float32", "bfloat16", "4bit"]
    gradient_checkpointing: bool
    packing: bool | Literal["auto"]
    _: KW_ONLY
    folder: Path = derived()
    is_shared: bool = derived()
    """Whether the ranks compute on the host's copy of the frozen weights."""
    task: str = derived()

    takes_ids, is_built_in = True, False

    def __post_init__(self) -> None:
        require(self.lora.rank or self.dtype == "float32", "model.dtype", self.dtype, "float32 without model.lora.rank")

    @classmethod
    def usual_local(cls, values: dict[str, Any]) -> dict[str, Any]:
        has_adapters = isinstance(values["lora"], dict) and values["lora"].get("rank")
        return {"optimizer": "adamw", "lr": 3e-4 if has_adapters else 2e-5, "batch_size": 8}

    @property
    def setting(self) -> str:
        return f"model={self.name}"

    def find_folder(self) -> Path:
        raise NotImplementedError

    def located(self, device: str | None = None) -> "Transformers":
        with needs_extra("lora", f"model={self.name}"):
            import transformers  # noqa: F401
        is_shared = self.is_shared if device is None else device == "cpu"
        return replace(self, folder=self.folder or self.find_folder(), is_shared=is_shared)

    @property
    def published_hash(self) -> str:
        return published.hash_of_model(self.located().folder)

    @functools.cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with refusing(f"{self.setting}: can't be loaded"), published.quietly():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def language(self) -> Language:
        config = self.config
        start = getattr(config, "decoder_start_token_id", None) if config.is_encoder_decoder else None
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        return Language(str(self.folder), longest, start, tuple(name for _, name in sorted(config.id2label.items())))

    @property
    def head(self) -> str:
        head = HEADS.get(self.task, "SequenceClassification")
        return "Seq2SeqLM" if head == "CausalLM" and self.config.is_encoder_decoder else head

    def check_task(self, task: str) -> None:
        if task in ("segmentation", "text_detection"):
            raise ConfigError(f"model={self.name}: reads texts, and is not for {task}")

    def for_task(self, task: str) -> "Transformers":
        return replace(self, task="next_token" if task == "dpo" else task)

    def attends_within(self, tokens: int) -> bool:
        """Whether a token of so long a text sees only a part of what came before."""
        return any((getattr(self.config.get_text_config(), key, None) or tokens) < tokens for key in WINDOWS)

    def abridged(self, x: Tensors, y: Tensors) -> tuple[Tensors, Tensors]:
        def cut(own: Any) -> Any:
            if isinstance(own, Padded):
                return Padded(own.values[..., :TRIAL_TOKENS], own.sizes.clamp(max=TRIAL_TOKENS))
            return own[..., :TRIAL_TOKENS] if own.dim() > 1 else own

        x = tree_map(cut, x, is_leaf=lambda own: isinstance(own, Padded))
        return x, tree_map(cut, y) if self.task in HEADS else y

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        import transformers

        more: dict[str, Any] = {} if self.task == "next_token" else {"num_labels": classes}
        if self.dtype == "4bit":
            with needs_extra("4bit", "model.dtype=4bit"):
                import bitsandbytes  # noqa: F401
            more["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            more["device_map"] = "cpu"
        kind, dtype = getattr(transformers, f"AutoModelFor{self.head}"), getattr(torch, self.dtype, torch.float32)
        is_shared = bool(self.is_shared and self.lora.rank and self.dtype != "4bit")
        with refusing(f"{self.setting}: can't be loaded by AutoModelFor{self.head}"):
            model, new = published.load(kind, self.folder, dtype, is_shared, **more)
        if new and self.task == "next_token":
            raise ConfigError(f"{self.setting}: is no whole language model, since its files lack {min(new)}")
        if self.head == "CausalLM" and getattr(model.config, "is_decoder", True) is False and _masks(model.config):
            raise ConfigError(f"{self.setting}: sees the tokens after each, so it can't be trained to predict them")
        if getattr(model.config, "pad_token_id", None) is None and "Classification" in self.head:
            model.config.pad_token_id = model.config.eos_token_id
        model.config.use_cache = False
        model.name_or_path = model.config.name_or_path = getattr(self, "pretrained", str(self.folder))
        if self.gradient_checkpointing:
            with refusing("model.gradient_checkpointing=true: doesn't work for this model"):
                model.activation_checkpointing_enable({"use_reentrant": False})
        from_files = [weight for name, weight in model.named_parameters() if name not in new]
        module = self._with_adapters(model, new) if self.lora.rank else model
        return mark_published(module, from_files).train()

    def _with_adapters(self, model: nn.Module, new: set[str]) -> nn.Module:
        """The `new` weights train too."""
        with needs_extra("lora", "model.lora.rank"):
            import peft
        lora, layers = self.lora, sorted({name.rpartition(".")[0] for name in new})
        config = peft.LoraConfig(
            task_type=PEFT_TASKS.get(self.head, "SEQ_CLS"),
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * (lora.rank or 0),
            lora_dropout=lora.dropout,
            target_modules={"auto": None, "all": "all-linear"}.get(str(lora.targets), list(lora.targets)),
            modules_to_save=layers or None,
            revision=getattr(self, "revision", None),
        )
        with (
            refusing("model.lora.targets: can't get adapters", advice="Name some layers, or say all"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            module: nn.Module = peft.get_peft_model(model, config)
        for layer in module.modules():
            if any(own.requires_grad and own.dtype != torch.float32 for own in layer.parameters(recurse=False)):
                layer.float().register_forward_pre_hook(_in_float32)
        return module

    def attach(self, module: nn.Module, unpacker: Unpacker) -> None:
        if not self.packs:
            return super().attach(module, unpacker)
        with published.quietly():
            return replace_forward(module, Packed(unpacker, module))

    def without_effect(self, run: Any) -> Reasons:
        return {
            "model.lora.alpha model.lora.dropout model.lora.targets": not self.lora.rank and "model.lora.rank is null",
            "model.lora.dropout": not run.config.task.has_dropout and f"task={run.config.task.name} has no dropout",
        }


def _masks(config: Any) -> bool:
    """Whether it is an encoder, such as BERT."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(config) in MODEL_FOR_MASKED_LM_MAPPING


def _in_float32(layer: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    return given[0].float(), *given[1:]


@option("model=huggingface")
class HuggingFace(Transformers):
    pretrained: str
    revision: str | None

    @property
    def setting(self) -> str:
        return f"model.pretrained={self.pretrained}"

    def find_folder(self) -> Path:
        return published.folder_of(self.pretrained, self.revision)

    def without_effect(self, run: Any) -> Reasons:
        is_local = Path(self.pretrained).expanduser().is_dir()
        return {**super().without_effect(run), "model.revision": is_local and "model.pretrained is a folder"}


@option("model=random_llama")
class RandomLlama(Transformers):
    """A small Llama that reads bytes and has never been trained, to try things out without a download."""

    width: Count
    layers: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % 32 == 0, "model.width", self.width, "a multiple of 32")

    def find_folder(self) -> Path:
        return published.made_once(f"random_llama-{self.width}-{self.layers}", self._make)

    def _make(self, folder: Path) -> None:
        from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

        tokenizer, width = ByT5Tokenizer(extra_ids=0), self.width
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 16}
        tokens = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        config = LlamaConfig(
            vocab_size=len(tokenizer), num_hidden_layers=self.layers, initializer_range=width**-0.5, **sizes, **tokens
        )
        with torch.random.fork_rng([]), published.quietly():
            torch.manual_seed(0)
            LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
