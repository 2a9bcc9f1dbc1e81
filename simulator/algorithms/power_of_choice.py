"""Power-of-Choice: Cho, Wang and Joshi, "Client Selection in Federated Learning: Convergence Analysis and
Power-of-Choice Selection Strategies" (arXiv 2010.01243).

Candidates are drawn without replacement, with chances by samples held. Each receives the global model and reports its
loss. Those with the highest train, and their mean is plain.
"""

from typing import Literal

import numpy as np

from simulator import Choice, Context, Federation, Gather, Selection, option, require


@option("selection=power_of_choice")
class PowerOfChoice(Choice, Selection):
    candidates: int | Literal["auto"]
    """The paper's d; `auto` is twice the cohort."""

    evenly = needs_global_model = True

    def select(self, fed: Federation, count: int, context: Context) -> np.ndarray:
        online, wanted = fed.online(), 2 * count if self.candidates == "auto" else self.candidates
        require(wanted >= count, "selection.candidates", wanted, f"at least the {count} clients of a round")
        sizes = fed.sizes(online)
        drawn = np.sort(context.rng.choice(online, min(wanted, len(online)), replace=False, p=sizes / sizes.sum()))
        losses = fed.poll(drawn, lambda pack: {"loss": Gather(pack.loss(fed.model))})["loss"]
        return drawn[np.argsort(-losses.numpy(), kind="stable")[:count]]
