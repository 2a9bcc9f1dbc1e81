"""Predicting the token after each of a window's: cross-entropy. Scores weigh every predicted token alike."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.sources.text_rows import UNKNOWN
from simulator.data.sources.tokens import NO_TOKEN
from simulator.errors import ConfigError
from simulator.tasks.task import Supervised, TaskChoice


@option("task=next_token")
class NextToken(Supervised):
    last_only: bool = derived()
    """Whether only the token after a whole window is a target, as in LEAF."""
    unknown: int | None = derived()
    """The id of all words outside the vocabulary. As in LEAF, predicting it is never right."""

    takes, needs_logits, class_axis = "next_token", True, -1

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def fitted_data(self, data: FederatedData) -> FederatedData:
        if data.augmentation.names or data.scaling:
            raise ConfigError("task=next_token: token ids take neither data.augment nor data.normalize")
        return replace(data, keep_integers=True)

    def fitted(self, data: FederatedData) -> TaskChoice:
        assert data.target is not None
        unknown = data.encoding["words"].index(UNKNOWN) if "words" in data.encoding else None
        return replace(self, last_only=bool((data.target[:, :-1] == NO_TOKEN).all()), unknown=unknown)

    def check_output(self, output: Any, x: Tensor, outputs: int) -> None:
        shapes = [x.shape, x.shape[:1]] if self.last_only else [x.shape]
        if not isinstance(output, Tensor) or output.shape[:-1] not in shapes or output.shape[-1] < outputs:
            raise ConfigError(f"model: must return shape {(*x.shape, outputs)} for these tokens; try model=char_lstm")

    def aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, V] and [B, T], where T is 1 if only the last token counts."""
        if self.last_only:
            output, y = output.unsqueeze(1) if output.dim() == 2 else output[:, -1:], y[:, -1:]
        return output, y.long()

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        each = F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none", label_smoothing=label_smoothing)
        return each.reshape(y.shape).sum(1) / (y != NO_TOKEN).sum(1)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        output, y = self.aligned(output, y)
        tokens, right = (y != NO_TOKEN).sum(1), output.argmax(2) == y
        return {
            "right": (right if self.unknown is None else right & (y != self.unknown)).sum(1),
            "loss": self.usual_losses(output, y, 0) * tokens,
            "tokens": tokens,
        }

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        loss = means["loss"] / means["tokens"]
        return {"accuracy": means["right"] / means["tokens"], "loss": loss, "perplexity": np.exp(np.minimum(loss, 700))}
