"""Choose the clients whose last reported loss is highest (Cho et al., arXiv 2010.01243), and first those never seen."""

import numpy as np

from simulator import Selection


class HighestLoss(Selection):
    def select(self, fed, count, context):
        online = context.rng.permutation(fed.online())  # Chance breaks a tie.
        losses = [context.state.get(str(client), np.inf) for client in online]
        return online[np.argsort(np.negative(losses), kind="stable")[:count]]

    def observe(self, clients, losses, context):
        context.state.update({str(client): float(loss) for client, loss in zip(clients, losses, strict=True)})
