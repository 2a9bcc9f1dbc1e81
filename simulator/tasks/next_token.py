"""A class for each token of a sample: the next token, or a tag. The loss and the scores weigh every token alike."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.inputs import INPUT_IDS
from simulator.data.sources.text_rows import UNKNOWN
from simulator.data.sources.tokens import NO_TOKEN
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.models.language.answers import Answering
from simulator.models.language.packing import Logits
from simulator.models.outputs import widened
from simulator.tasks.task import OUTPUT, Measure, Supervised, Survey, TaskChoice, described
from simulator.tasks.text_scores import TEXT_SCORES


def token_losses(output: Tensor | Logits, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """For logits [B, T, V]: each token's cross-entropy [B, T], which is 0 without a label."""
    if isinstance(output, Logits):
        return output.token_scores(y, label_smoothing)[0]
    logits = widened(output).flatten(0, 1)
    return F.cross_entropy(logits, y.flatten(), reduction="none", label_smoothing=label_smoothing).reshape(y.shape)


def prompt_and_answer(ids: list[int], targets: list[int], has_encoder: bool) -> tuple[list[int], list[int]]:
    """The last run of labelled tokens is the answer."""
    start = end = max(place for place, token in enumerate(targets) if token != NO_TOKEN) + 1
    while start and targets[start - 1] != NO_TOKEN:
        start -= 1
    return ids if has_encoder else ids[: start + 1], targets[start:end]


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
        return token_losses(output, y, label_smoothing).sum(1) / self.sample_weights(y).clamp(min=1)

    def mean_of_each(self, losses: Tensor, y: Tensors) -> Tensor:
        if losses.shape != y.shape:
            return super().mean_of_each(losses, y)
        return (losses * (y != NO_TOKEN)).sum(1) / self.sample_weights(y).clamp(min=1)

    def is_right(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        output, y = self.aligned(output, y)
        is_packed = isinstance(output, Logits)
        losses, predicted = output.token_scores(y, 0) if is_packed else (token_losses(output, y), output.argmax(2))  # type: ignore[attr-defined]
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
    answering: Answering | None = derived()
    text_scores: tuple[str, ...] = derived()
    """Those of `eval.metrics` that judge generated answers."""

    takes = "next_token"

    def fitted_data(self, data: FederatedData) -> FederatedData:
        if data.augmentation.names or data.scaling or data.client_scaling:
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
        found = super().summary(means) | {name: means[name] for name in self.text_scores or ()}
        return found | {"perplexity": np.exp(np.minimum(found["loss"], 700))}

    @property
    def has_metrics(self) -> bool:
        return self.answering is not None

    def scorer(self, survey: Survey) -> tuple[Measure, dict[str, float]]:
        usual, _ = super().scorer(survey)
        return (
            lambda module, x, y: self._answered(module, x, y) | usual(module, x, y)
        ) if self.answering else usual, {}

    def _answered(self, module: nn.Module, x: Tensors, y: Tensor) -> dict[str, Tensor]:
        """As OUTPUT, each token of an answer is 1 more than its id, so that 0 can fill them up."""
        answering, texts = self.answering, x[INPUT_IDS]
        assert answering is not None
        samples = zip(texts.values.tolist(), texts.sizes.tolist(), y.tolist(), strict=True)
        prompts, wanted = zip(*(prompt_and_answer(ids[:n], own, len(x) > 1) for ids, (n,), own in samples), strict=True)
        answers = answering.answers(module, list(prompts))
        pairs = [(answering.text(own), answering.text(other)) for own, other in zip(answers, wanted, strict=True)]
        found = {name: torch.tensor([TEXT_SCORES[name](*pair) for pair in pairs]) for name in self.text_scores}
        tokens = [torch.tensor([*own, -1]) + 1 for own in answers]
        return found | {OUTPUT: nn.utils.rnn.pad_sequence(tokens, batch_first=True)}
