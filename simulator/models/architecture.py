"""How a config turns into a module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from simulator import randomness
from simulator.choices import LIVE, Choice, Custom
from simulator.data.inputs import Inputs
from simulator.errors import ConfigError
from simulator.models.arguments import Signature, give_attention_masks, unpacker
from simulator.models.modes import hold_modes
from simulator.models.tying import copy_of


@dataclass(frozen=True)
class Architecture(Choice, ABC):
    stem: ClassVar[str | None] = None
    """The last of the first few layers, after which the model can be cut between two parties."""

    def divided(self, split: int) -> "Architecture":
        """The same depth, with about 1 / split of the parameters."""
        raise ConfigError(f"model={self.name}: can't be divided in width; use mlp, wide_resnet or a resnet from 18 up")

    @abstractmethod
    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        """A new module for samples of `shape`, which has no batch axis."""

    def check_task(self, task: str) -> None:
        """Refuse data for a task that it is not made for."""
        made_for = {"next_token": "char_lstm or transformer", "text_detection": "ctpn", "segmentation": "unet"}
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


@dataclass(frozen=True)
class CustomModel(Custom, Architecture):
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
        return hold_modes(copy_of(module) if self._target_.startswith(LIVE) else module)


@dataclass(frozen=True)
class WithArguments(Architecture):
    """Its modules are called with `x`, and their `forward` gets the tensors and masks which that stands for."""

    inner: Architecture
    inputs: Inputs | None
    padding: int | None

    @property
    def stem(self) -> str | None:  # type: ignore[override]
        return self.inner.stem

    def divided(self, split: int) -> Architecture:
        return replace(self, inner=self.inner.divided(split))

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        if self.inputs and self.inputs.is_packed:
            first, *others = self.inputs.leaves
            shape = (sum(leaf.size for leaf in self.inputs.leaves),) if others else first.shape
        module = self.inner.build(shape, classes)
        give_attention_masks(module, self.padding)
        if self.inputs:
            hook = unpacker(module, self.inputs, isinstance(self.inner, CustomModel), takes_integers(module))
            module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        return module


def takes_integers(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


class WithChannels(nn.Module):
    """Gives grey images of shape [B, H, W] their channel axis."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1) if x.dim() == 3 else x
