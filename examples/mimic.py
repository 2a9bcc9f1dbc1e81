"""Mimic (after Karimireddy et al., arXiv 2006.09365): all attackers copy one unusual client, so that it seems usual."""

from simulator import Attack


class Mimic(Attack):
    def forge(self, honest, own, context):
        strays = context.state.setdefault("strays", {})  # How far each client has been from the mean, in all.
        for client, distance in zip(honest.clients.tolist(), honest.norms(honest.mean()).tolist(), strict=True):
            strays[client] = strays.get(client, 0) + distance
        victim = max(honest.clients.tolist(), key=strays.get)
        return honest[honest.clients == victim].matrix()[0]  # [d]
