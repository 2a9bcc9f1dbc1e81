"""How a config turns into a module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.choices import LIVE, Choice, Custom, Reasons, locate, option
from simulator.data.inputs import Inputs, Leaf
from simulator.data.samples import Language
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError, one_line
from simulator.models.arguments import Arguments, Signature, for_users
from simulator.models.modes import hold_modes
from simulator.models.tying import copy_of
from simulator.models.unpacking import Unpacker, give_inner_masks, unpack_with


@dataclass(frozen=True)
class Architecture(Choice, ABC):
    """A kind of model, which builds a module for the data at hand."""

    by_size: bool = field(default=False, kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """Whether padding would change its output, so that it gets the samples of each size in turn."""
    packs: bool = field(default=False, kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """Whether it takes a batch's texts end to end, without padding."""
    is_old: bool = field(default=False, kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """Whether its run began before revision 3, and so gets its inputs as it did then."""

    takes_ids: ClassVar[bool] = False
    """Whether it may look tokens up in an embedding. Any other model needs them counted."""
    is_built_in: ClassVar[bool] = True
    """Whether it is built for the shape of a sample, which it takes as one tensor."""
    stem: ClassVar[str | None] = None
    """The last of the first few layers, after which the model can be cut between two parties."""

    def divided(self, split: int) -> "Architecture":
        """The same depth, with about 1 / split of the parameters."""
        raise ConfigError(f"model={self.name}: can't be divided in width; use mlp, wide_resnet or a resnet from 18 up")

    @abstractmethod
    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        """A new module for samples of `shape`, which has no batch axis."""

    @classmethod
    def usual_local(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Given its own settings, the `local.*` ones that suit it better than the defaults."""
        return {}

    def located(self, device: str | None = None) -> "Architecture":
        """With any files of its own at hand, for this kind of device."""
        return self

    @property
    def language(self) -> Language | None:
        """Of a published language model, once that is located."""
        return None

    @property
    def published_hash(self) -> str | None:
        """Of weights that a run keeps by name alone."""
        return None

    def for_task(self, task: str) -> "Architecture":
        return self

    def for_columns(self, encoding: dict[str, Any]) -> "Architecture":
        """Given what the data's features stand for."""
        return self

    def attach(self, module: nn.Module, unpacker: Unpacker) -> None:
        """Let a new module be called with `x`."""
        unpack_with(module, unpacker, self.by_size)

    def abridged(self, x: Tensors, y: Tensors) -> tuple[Tensors, Tensors]:
        """A part of each sample that is enough to try it on."""
        return x, y

    def check_task(self, task: str) -> None:
        """Refuse data for a task that it is not made for."""
        made_for = {"next_token": "char_lstm or transformer", "text_detection": "ctpn", "segmentation": "unet"}
        made_for |= dict.fromkeys(("tagging", "dpo"), "huggingface or custom")
        if advice := made_for.get(task):
            raise ConfigError(f"model={self.name}: is not for {task}; try model={advice}")

    def count_inputs(self) -> int:
        """How many arguments its `forward` needs, masks aside."""
        return 1

    @property
    def is_pretrained(self) -> bool:
        return False

    def load_pretrained(self, module: nn.Module) -> None:
        """Give a new module the published weights that it starts from."""
        raise NotImplementedError

    def image_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Channels, height and width."""
        if len(shape) not in (2, 3):
            raise ConfigError(f"model={self.name} needs images, but a sample has shape {shape}; try model=mlp")
        channels, height, width = (1, *shape)[-3:]
        if width <= 4 < channels:
            raise ConfigError(
                f"model={self.name} needs images as (channels, height, width), but a sample has shape {shape}; "
                "save x.transpose(0, 3, 1, 2)"
            )
        return channels, height, width

    def without_effect(self, run: Any) -> Reasons:
        return {
            "model.groups": getattr(self, "norm", "group") != "group" and "model.norm is not group",
            "model.pretrained": run.config.init_weights is not None and "init_weights takes its place",
        }


@option("model=custom")
class CustomModel(Custom, Architecture):
    takes_ids, is_built_in = True, False

    def check_task(self, task: str) -> None:
        """Its output will tell."""

    def count_inputs(self) -> int:
        generators = randomness.global_states(with_torch=True)
        try:
            return Signature.of(self.build((), 0)).required
        except ConfigError:
            return 1  # It will fail again, where that is not taken for the data's fault.
        finally:
            randomness.restore_globals(generators)

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        module = self.instantiate("model")
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model._target_={self._target_}: gave a {type(module).__name__}, not a torch.nn.Module")
        if isinstance(module, torch.jit.ScriptModule):
            raise ConfigError(
                "model: is TorchScript, whose layers take no hooks. Give the nn.Module that it was made from"
            )
        return hold_modes(self._copied(module) if self._target_.startswith(LIVE) else module)

    def _copied(self, module: nn.Module) -> nn.Module:
        """Even a function may return layers that the caller holds. If they can't be copied, it has made them anew."""
        try:
            return copy_of(module)
        except ConfigError:
            raise
        except Exception as error:
            if module is not locate(self._target_, "model._target_"):
                return module
            raise ConfigError(f"model: can't be copied ({one_line(error)}). Give a function that builds it") from None


@dataclass(frozen=True)
class WithArguments(Architecture):
    """Its modules are called with `x`, and their `forward` gets the tensors and masks which that stands for."""

    inner: Architecture
    inputs: Inputs | None
    padding: int | None
    """If a sample is simply token ids, the one that fills it up."""

    @property
    def stem(self) -> str | None:  # type: ignore[override]
        return self.inner.stem

    @property
    def is_built_in(self) -> bool:  # type: ignore[override]
        return False

    def divided(self, split: int) -> Architecture:
        return replace(self, inner=self.inner.divided(split))

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        inputs, is_old = self.inputs or Inputs((Leaf((), shape, "integer", (0,)),)), self.inner.is_old
        module = self.inner.build(shape, classes)
        is_whole = self.inner.is_built_in or inputs.collate
        arguments = Arguments("whole") if is_whole else for_users(Signature.of(module), inputs, is_old)
        # A decoder's classifier finds a text's last token by the model's own padding token, and not by the mask.
        filler = None if is_old else _padding_token(module)
        filler = self.padding if filler is None else filler
        if self.padding is not None and filler is not None and filler >= 0:
            give_inner_masks(module, filler)
        unpacker = Unpacker(inputs, arguments, self.padding, max(filler or 0, 0))
        self.inner.attach(module, unpacker)
        return module


def _padding_token(module: nn.Module) -> int | None:
    """That of a Hugging Face model, which may be a layer of this one."""
    found = (getattr(getattr(layer, "config", None), "pad_token_id", None) for layer in module.modules())
    return next((token for token in found if isinstance(token, int) and token >= 0), None)


def takes_integers(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


class WithChannels(nn.Module):
    """Gives grey images of shape [B, H, W] their channel axis."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1) if x.dim() == 3 else x
