"""A class for each token of a sample: the next token, or a tag. The loss and the scores weigh every token alike."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.sources.text_rows import UNKNOWN
from simulator.data.sources.tokens import NO_TOKEN
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.tasks.task import OUTPUT, Supervised, TaskChoice, described


def token_scores(output: Any, y: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """For logits [B, T, V]: each token's cross-entropy, which is 0 without a label, and the likeliest class [B, T]."""
    each = F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none", label_smoothing=label_smoothing)
    return each.reshape(y.shape), y if torch.is_grad_enabled() else output.argmax(2)


@dataclass(frozen=True)
class ByToken(Supervised):
    needs_logits, class_axis = True, -1

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        shape: Any = getattr(output, "shape", ())
        if len(shape) != 3 or shape[0] != len(y) or shape[1] < y.shape[1] or shape[2] < outputs:
            raise ConfigError(
                f"model: returns {described(output)}, and task={self.name} needs {(*y.shape, outputs)}: "
                "a logit for each token and class"
            )

    def aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, V] and [B, T]. One of them may have been padded further."""
        output = output.unsqueeze(1) if len(output.shape) == 2 else output
        if (length := output.shape[1]) > y.shape[1]:
            output = output[:, : y.shape[1]]
        return output, (y[:, :length] if length < y.shape[1] else y).long()

    def sample_weights(self, y: Tensors) -> Tensor:
        found: Tensor = (y != NO_TOKEN).sum(1)
        return found

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return token_scores(output, y, label_smoothing)[0].sum(1) / self.sample_weights(y).clamp(min=1)

    def mean_of_each(self, losses: Tensor, y: Tensors) -> Tensor:
        if losses.shape != y.shape:
            return super().mean_of_each(losses, y)
        return (losses * (y != NO_TOKEN)).sum(1) / self.sample_weights(y).clamp(min=1)

    def is_right(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        output, y = self.aligned(output, y)
        losses, predicted = token_scores(output, y)
        return {"right": self.is_right(predicted, y).sum(1), "loss": losses.sum(1), "tokens": self.sample_weights(y)}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"accuracy": means["right"] / means["tokens"], "loss": means["loss"] / means["tokens"]}


@option("task=tagging")
class Tagging(ByToken):
    takes = "tagging"

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return super().scores(output, y) | {OUTPUT: self.aligned(output, y)[0]}


@option("task=next_token")
class NextToken(ByToken):
    last_only: bool = derived()
    """Whether only the token after a whole window is a target, as in LEAF."""
    unknown: int | None = derived()
    """The id of all words outside the vocabulary. As in LEAF, predicting it is never right."""

    takes = "next_token"

    def fitted_data(self, data: FederatedData) -> FederatedData:
        if data.augmentation.names or data.scaling:
            raise ConfigError("task=next_token: token ids take neither data.augment nor data.normalize")
        return replace(data, keep_integers=True)

    def fitted(self, data: FederatedData) -> TaskChoice:
        unknown = data.encoding["words"].index(UNKNOWN) if "words" in data.encoding else None
        last_only = isinstance(data.target, np.ndarray) and bool((data.target[:, :-1] == NO_TOKEN).all())
        return replace(self, last_only=last_only, unknown=unknown)

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        shape = getattr(output, "shape", (0,))
        if shape[:-1] not in ([y.shape, y.shape[:1]] if self.last_only else [y.shape]) or shape[-1] < outputs:
            raise ConfigError(f"model: must return shape {(*y.shape, outputs)} for these tokens; try model=char_lstm")

    def aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """T is 1 if only the last token counts."""
        if self.last_only:
            output, y = output if len(output.shape) == 2 else output[:, -1:], y[:, -1:]
        return super().aligned(output, y)

    def is_right(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y if self.unknown is None else (predicted == y) & (y != self.unknown)

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = super().summary(means)
        return found | {"perplexity": np.exp(np.minimum(found["loss"], 700))}
