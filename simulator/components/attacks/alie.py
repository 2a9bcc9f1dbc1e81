"""A little is enough: Baruch et al., arXiv 1902.06156.

All send mean - z * standard deviation, of the honest updates. With f attackers among K, they need s = floor(K / 2 + 1)
- f honest clients on their side for a majority, so z is by default the normal quantile of (K - f - s) / (K - f).
"""

from statistics import NormalDist

from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack, AttackSetup
from simulator.components.updates import Updates
from simulator.custom import Context
from simulator.errors import require


@option("attack=alie")
class Alie(ActiveAttack):
    z: float | None

    def check(self, setup: AttackSetup) -> None:
        clients, attackers = setup.clients, setup.attackers
        among = f"{attackers} of the {clients} clients of a round attack"
        require(self.z is not None or attackers <= clients // 2, "attack.z", "null", f"a number where {among}")
        if self.z is None and self.fraction:
            z = usual_z(clients, attackers)
            why = f"Where {among}, ALIE's formula gives z = {z:.3g}, which is no attack"
            require(z > 0, "attack.z", "null", f"a number, as in attack.z=1.5. {why}")

    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        z = usual_z(len(honest) + len(own), len(own)) if self.z is None else self.z
        return honest.mean() - z * honest.std()


def usual_z(clients: int, attackers: int) -> float:
    """Attackers who are drawn as a majority by chance act as if they needed one more."""
    honest, needed = clients - attackers, max(clients // 2 + 1 - attackers, 1)
    return NormalDist().inv_cdf((honest - needed) / honest) if honest > needed else 0.0
