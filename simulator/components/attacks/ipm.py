"""Inner product manipulation: Xie et al., arXiv 1903.03936. All send -scale times the honest updates' mean."""

from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack
from simulator.components.updates import Updates
from simulator.custom import Context


@option("attack=ipm")
class Ipm(ActiveAttack):
    scale: float

    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        return -self.scale * honest.mean()
