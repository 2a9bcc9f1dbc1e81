"""`fedstack audit`: what a run's model gives away of its members, and a client's update of its pictures."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from simulator import randomness
from simulator.algorithms.fedavg import FedAvg
from simulator.components.rules.aggregator import Averaging
from simulator.components.rules.secure_sum import SecureSum
from simulator.data import channels
from simulator.engine.batches.plan import Plan
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.evaluation.evaluator import Evaluator
from simulator.evaluation.inversion import invert, paired, psnr, simulated_update
from simulator.evaluation.membership import infer_membership
from simulator.federation.federation import Federation
from simulator.federation.messages import Message, Update
from simulator.federation.pack import Pack
from simulator.interface import Algorithm
from simulator.job.job import Job
from simulator.job.loop import at_checkpoint
from simulator.models.modes import turn_dropout_off
from simulator.population.cohort import Cohort
from simulator.runtime.group import Group

MOST_PICTURES, MOST_STEPS, SURVEYED = 128, 20, 1024


class Audit(NamedTuple):
    findings: dict[str, Any]
    pictures: np.ndarray | None
    """The originals and what was recovered [2, N, height, width, channels], from 0 to 1."""


def audit_checkpoint(assignment: tuple[Job, str | None, int], group: Group) -> Audit:
    """On one rank. It takes the client whose update to invert, by default the first, and the iterations."""
    job, name, iterations = assignment
    with at_checkpoint(job, group) as (runner, models):
        fed, number = runner.fed, runner.fed.round
        client = fed.all_clients[:1] if name is None else fed.data.numbers_of([name], "--client")
        if client[0] not in fed.all_clients:
            raise ConfigError(f"--client {name}: has nothing to train on")
        if (model := Evaluator(fed, job.config.eval).score(models).model) is None or models.predict or models.scores:
            raise ConfigError(f"algorithm={job.config.algorithm.name}: has no global model to audit")
        leavers = fed.data.numbers_of(getattr(job.config.forget, "clients", ()), "forget.clients")
        members = np.setdiff1d(_trained(fed, runner.algorithm), leavers)
        findings = {"round": number, "membership": infer_membership(fed, model, members)}
        if reason := _obstacle(fed, runner.algorithm, client):
            return Audit(findings | {"inversion": {"skipped": reason}}, None)
        assert isinstance(runner.algorithm, FedAvg)
        fed.model = runner.state["model"] | models.shared
        fed.begin(number)
        inverted = _inverted(fed, runner.algorithm, client, iterations)
        return Audit(findings | {"inversion": inverted.findings}, inverted.pictures)


def _trained(fed: Federation, algorithm: Algorithm) -> np.ndarray:
    """The clients that were drawn, where the seed alone says so. Otherwise all."""
    sampler, system = fed.sampler, fed.sampler.system
    depends = fed.selection or sampler.poisson or sampler.clock.has_absences or system.deadline or system.over_selection
    if depends or fed.data.whole or not isinstance(algorithm, FedAvg):
        return fed.all_data.trainers
    draws = (sampler.draw(number, 0, fed.forecast(algorithm.workload())) for number in range(1, fed.round + 1))
    return np.unique(np.concatenate([np.zeros(0, int), *(draw.cohort.clients for draw in draws)]))


def _obstacle(fed: Federation, algorithm: Algorithm, client: np.ndarray) -> str | None:
    loader, cohort = fed.trainer.loader, Cohort.without_stragglers(client)
    steps, samples = int(fed.planner.step_counts(cohort)[0][0]), int(fed.planner.samples(cohort)[0])
    is_picture = loader.is_plain and len(loader.shape) in (2, 3) and not (fed.data.keep_integers or fed.data.has_gaps)
    reasons = {
        "the samples are no pictures with labels": not is_picture or fed.task.views,
        "the server sees only sums": isinstance(fed.pipeline.aggregator, SecureSum),
        "the algorithm sends no plain update": not (isinstance(algorithm, FedAvg) and algorithm.has_server_step),
        "it follows only SGD. For an update of that, add local.optimizer=sgd": fed.local.optimizer != "sgd",
        f"the client takes {steps:,} steps, and it follows up to {MOST_STEPS} on {MOST_PICTURES} pictures. For a "
        "shorter update, add local.steps=1": steps > MOST_STEPS or min(samples, fed.sizes(client)[0]) > MOST_PICTURES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _observed(fed: Federation, algorithm: FedAvg, client: np.ndarray) -> tuple[Weights, Plan]:
    """Its update after any compression, clipping and noise; and the batches behind it."""
    plans = []

    def work(pack: Pack) -> dict[str, Message]:
        update = algorithm.update(pack, fed.model)
        plans.append(pack.reported_plan or pack.latest_plan)
        return {"update": Update(update)}

    fed.pipeline = replace(fed.pipeline, aggregator=Averaging("samples", name="mean"))
    out = fed.on_safe_route(lambda: fed.begin(fed.round) or fed.exchange(Cohort.without_stragglers(client), work))  # type: ignore[func-returns-value]
    return {name: own for name, own in out["update"].items() if name in fed.parameters}, plans[-1]


def _inverted(fed: Federation, algorithm: FedAvg, client: np.ndarray, iterations: int) -> Audit:
    (observed, plan), trainer, loader = _observed(fed, algorithm, client), fed.trainer, fed.trainer.loader
    taken = [plan.rows[first:][:count] for first, count in zip(plan.first, plan.count, strict=True)]
    rows = np.unique(np.concatenate(taken))
    x, y = loader.fetch(loader.index(rows))
    surveyed = randomness.generator(fed.seed, "audit").choice(fed.data.rows, SURVEYED)
    usual = torch.cat([x, loader.fetch(loader.index(surveyed))[0]])
    # Each channel has a range of its own, since it may be scaled so.
    is_last = channels.are_last(fed.data.x)
    axes = (0, 1, 2) if is_last or x.dim() == 3 else (0, 2, 3)
    low, high = usual.amin(axes, True).expand_as(x), usual.amax(axes, True).expand_as(x)
    trainer.layout.load(fed.model)
    turn_dropout_off(trainer.module.train())
    start, local = {name: fed.model[name] for name in fed.parameters}, replace(fed.local, lr=fed.lr or fed.local.lr)
    batches = [np.searchsorted(rows, own) for own in taken]

    def update_of(guess: torch.Tensor) -> Weights:
        return simulated_update(
            trainer.module, start, guess, batches, lambda out, at: trainer.criterion(out, y[at]), local
        )

    def shown(pictures: torch.Tensor) -> np.ndarray:
        pictures = pictures[..., None] if x.dim() == 3 else pictures if is_last else pictures.movedim(1, 3)
        return pictures.cpu().numpy()

    randomness.seed_globals(fed.seed, fed.device)
    with torch.enable_grad():
        found = shown(invert(update_of, observed, low, high, iterations))
    originals, mean = (shown((each - low) / (high - low).clamp(min=1e-12)) for each in (x, usual.mean(0)))
    found = paired(found, originals)
    findings = {"client": str(fed.data.names[client[0]]), "pictures": len(rows), "steps": len(batches)}
    scores = {"psnr": psnr(found, originals), "psnr_of_the_mean_picture": psnr(mean, originals)}
    return Audit(findings | scores, np.stack([originals, found]))
