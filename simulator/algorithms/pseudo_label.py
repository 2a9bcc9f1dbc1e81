"""Pseudo-labels: Lee, "Pseudo-Label: The Simple and Efficient Semi-Supervised Learning Method for Deep Neural
Networks" (2013), with the threshold of FixMatch (Sohn et al., arXiv 2001.07685).

After a `warmup` of so many rounds, a client's unlabelled rows get the global model's class where its probability
reaches `threshold`. The client trains on those and on its labelled rows, and weighs in the mean by their number.
"""

from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import Algorithm, Federation, Pack, Range, State, Sum, Update, Whole, option


@option("algorithm=pseudo_label")
class PseudoLabel(Algorithm):
    threshold: Annotated[float, Range(0, 1)]
    warmup: Whole

    has_own_loss, uses_unlabelled, task = False, True, "classification"
    refuses = dict.fromkeys(("aggregator", "weighting", "privacy", "dp_sgd"), "weighs each client by the rows it chose")

    def round(self, fed: Federation, state: State) -> State:
        threshold = self.threshold if fed.round > self.warmup else np.inf

        def label(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            """Negative where there is still none. The second column marks a guess."""
            chances = module(x).float().softmax(1)
            is_guessed = (y < 0) & (chances.amax(1) >= threshold)
            return torch.stack([torch.where(is_guessed, chances.argmax(1), y), is_guessed.long()], 1)

        def work(pack: Pack) -> dict[str, Any]:
            found = [own.cpu().numpy().reshape(-1, 2) for own in pack.by_row(label, state["model"])]
            rows = [held[own[:, 0] >= 0] for held, own in zip(pack.rows, found, strict=True)]
            update = pack.update(state["model"], rows=rows, labels=[own[own[:, 0] >= 0, 0] for own in found])
            return {
                "update": Update(update, weights=np.array(list(map(len, rows)))),
                "guessed": Sum(torch.tensor([own[:, 1].sum() for own in found]), counted=False),
            }

        if not (out := fed.exchange(fed.sample(), work)):
            return state
        fed.metrics["train/pseudo_labels"] = int(out["guessed"])
        return fed.step(state, out["update"])
