"""An algorithm for tests, with every kind of state that a checkpoint must keep."""

import json
import os
import time

import pretend_streams
import torch

from simulator import Algorithm, Gather, Sum, Update
from simulator.runtime import signals


class Remembering(Algorithm):
    """Each client mixes its last update into the next one and counts its visits. A round has two exchanges."""

    def init(self, fed, model):
        return {**super().init(fed, model), "damping": 1.0, "visits": {}, "log": [torch.zeros(1, dtype=torch.float64)]}

    def round(self, fed, state):
        model, cohort = state["model"], fed.sample()
        zeros = {name: torch.zeros_like(model[name]) for name in fed.trainer.layout.parameters}

        def train(pack):
            update = pack.update(model)
            for name, last in pack.state.get("last", zeros).items():
                update[name] += 0.3 * state["damping"] * last
            pack.state.set("last", {name: update[name] for name in zeros})
            pack.state.set("visits", pack.state.get("visits", torch.tensor(0)) + 1)
            return {"update": Update(update)}

        def count(pack):
            visits = pack.state.get("visits", torch.tensor(0))
            return {"each": Gather(visits), "all": Sum(visits)}

        update, out = fed.exchange(cohort, train)["update"], fed.exchange(cohort, count)
        visits = state["visits"] | {client: state["visits"].get(client, 0) + 1 for client in cohort.clients.tolist()}
        assert out["each"].tolist() == [visits[client] for client in cohort.clients.tolist()]
        log = [state["log"][-1] + out["all"].item() / 3]
        fed.metrics["train/visits"] = log[0].item()
        return {**fed.step(state, update), "damping": state["damping"] * 0.999, "visits": visits, "log": log}


class Stalling(Remembering):
    """Round N lasts until a signal comes, if it finds a file `stall-N` in the working directory."""

    def round(self, fed, state):
        if os.path.exists(f"stall-{fed.round}"):
            print(f"stalled in {fed.round}, restarts: {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", flush=True)
            while True:
                signals.check()
                time.sleep(0.05)
        return super().round(fed, state)


class Distilling(Algorithm):
    """Its loss pulls the outputs towards a target that moves in every round from `since` on.

    The loss gets the target as `extras`, or from a `closure`, a `number` or a tensor changed `in_place`.
    """

    def __init__(self, how, since=1):
        object.__setattr__(self, "settings", (how, since, {}))

    def round(self, fed, state):
        how, since, kept = self.settings
        level = float(max(fed.round, since - 1))
        if how == "in_place":
            target = kept.setdefault("target", torch.zeros(3, device=fed.device)).fill_(level)
        else:
            target = level if how == "number" else kept.setdefault(level, torch.full((3,), level, device=fed.device))

        def loss(module, batch):
            output = module(batch.x)
            return batch.loss(output) + 0.1 * (output - batch.extras.get("target", target)).square().mean(1)

        extras = {"target": target} if how == "extras" else {}
        out = fed.exchange(
            fed.sample(), lambda pack: {"update": Update(pack.update(state["model"], loss=loss, extras=extras))}
        )
        return fed.step(state, out["update"])


class Counter:
    """A callback that writes down what the pretend device has counted by the end of each round."""

    def on_start(self, config, run_dir):
        self._file, self._counts = run_dir / "counts.json", []

    def on_round(self, metrics):
        self._counts.append(dict(pretend_streams.counts))
        self._file.write_text(json.dumps(self._counts))


class Choosing(Algorithm):
    """FedAvg with the `only` of each round in turn, or with a loss of its own."""

    def __init__(self, only=(None,), loss=None):
        self.only, self.loss = only, loss

    def own_loss(self, module, batch):
        output = module(batch.x)
        return {
            "each": lambda: batch.loss(output),
            "mean": lambda: batch.loss(output).mean(),
            "centred": lambda: batch.loss(output - 0.01 * output.mean(0)),
            "by_size": lambda: batch.loss(output) * 4 / len(output),
            "classes": lambda: output.sum(0).repeat(5),
        }[self.loss]()

    def round(self, fed, state):
        only = self.only[(fed.round - 1) % len(self.only)]

        def work(pack):
            update = pack.update(state["model"], only=only, **({"loss": self.own_loss} if self.loss else {}))
            return {
                "update": Update(
                    {name: update[name] for name in update if not only or len(self.only) == 1 or name in only}
                )
            }

        return fed.step(state, fed.exchange(fed.sample(), work)["update"])


class OwnStep(Algorithm):
    """Adds the mean update itself. With `every`, it only waits between its calls to `fed.step`."""

    def __init__(self, every=None):
        self.every = every

    def round(self, fed, state):
        update = fed.exchange(fed.sample(), lambda pack: {"update": Update(pack.update(state["model"]))})["update"]
        if self.every:
            return state if fed.round % self.every else fed.step(state, update)
        return state | {"model": {name: w + update[name] for name, w in state["model"].items()}}


class Defending(Algorithm):
    """Takes the shortest update: of those that arrive, or of a side message."""

    def __init__(self, source):
        self.source = source

    def round(self, fed, state):
        def work(pack):
            update = pack.update(state["model"])
            side = {} if self.source == "updates" else {"side": Gather({k: t.clone() for k, t in update.items()})}
            return {"update": Update(update, each=self.source == "updates"), **side}

        out = fed.exchange(fed.sample(), work)
        each = {**out}["side"] if self.source == "both" else out[self.source]
        norms = torch.cat([stack.flatten(1) for stack in each.values()], 1).norm(dim=1)
        fed.metrics["longest"] = norms.max()
        return fed.step(state, {name: stack[norms.argmin()] for name, stack in each.items()})


class Tallying(Algorithm):
    """Its loss counts the samples in a tensor of its own."""

    def round(self, fed, state):
        seen = torch.zeros(len(fed.data.y))

        def loss(module, batch):
            seen.index_add_(0, batch.rows, torch.ones(len(batch.rows)))
            return batch.loss(module(batch.x))

        out = fed.exchange(fed.sample(), lambda pack: {"update": Update(pack.update(state["model"], loss=loss))})
        fed.metrics["seen"] = seen.sum()
        return fed.step(state, out["update"])
