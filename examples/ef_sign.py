"""EF-signSGD (Karimireddy et al., arXiv 1901.09847): send a sign for each weight, and keep the error for next time."""

import torch

from simulator import Algorithm, Update


class EfSign(Algorithm):
    def round(self, fed, state):
        model = state["model"]
        zeros = {name: torch.zeros_like(model[name]) for name in fed.trainer.layout.parameters}

        def work(pack):  # Every tensor in here leads with an axis over the pack's clients.
            update, error = pack.update(model), pack.state.get("error", zeros)
            for name in zeros:
                wanted = update[name] + error[name]
                flat = wanted.reshape(len(wanted), -1)
                update[name] = (flat.sign() * flat.abs().mean(1, keepdim=True)).view_as(wanted)
                error[name] = wanted - update[name]
                pack.count(up=flat.numel() // 8 + 4 * len(flat))
            pack.state.set("error", error)
            return {"update": Update(update, counted=False)}

        out = fed.exchange(fed.sample(), work)
        return fed.step(state, out["update"]) if out else state
