"""A job, as every rank runs it: round after round, with rank 0 keeping the record."""

import contextlib
import time
from pathlib import Path

import torch

from simulator.engine import packs
from simulator.engine.evaluation import Evaluator
from simulator.engine.federation import Federation
from simulator.engine.loader import Loader
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.job import Job
from simulator.runs.folder import PROFILE
from simulator.runs.record import Metrics, Record
from simulator.runtime.group import Group
from simulator.runtime.memory import keep_freed_memory
from simulator.runtime.profiler import Stopwatch


def run_rounds(assignment: tuple[Job, Path], group: Group) -> Metrics:
    """Train, writing to a run folder that the caller has claimed. Returns the last round's metrics."""
    started = time.monotonic()
    job, folder = assignment
    config = job.config
    fed = federation(job, group)
    evaluator = Evaluator(fed, config.eval, packs.chunk_size(job.packer.cost, job.devices.kind == "cpu"))
    state = config.algorithm.init(fed, fed.trainer.layout.copy())
    lines = _introduction(job, group.gather(str(fed.trainer.loader.device)))

    with (
        Record(folder, config.rounds, lines) if group.rank == 0 else contextlib.nullcontext() as record,
        contextlib.ExitStack() as trace,
    ):
        scores = None
        metrics: Metrics = {}
        for number in range(1, config.rounds + 1):
            if config.profile and number == min(2, config.rounds):
                trace.enter_context(fed.stopwatch.tracing(folder / PROFILE / f"rank{group.rank}.json"))
            fed.begin(number)
            with fed.stopwatch.phase("server"):
                state = config.algorithm.round(fed, state)
            metrics = dict(fed.metrics)
            if number == config.rounds or (config.eval.every and number % config.eval.every == 0):
                with fed.stopwatch.phase("evaluate", whole=True):
                    scores = evaluator.score(state["model"])
                metrics |= scores.metrics
            metrics = {"round": number, "elapsed": _since(started), **metrics, **fed.stopwatch.lap()}
            if record:
                record.round(metrics)
            if number == min(4, config.rounds):
                trace.close()
        if scores is None:
            scores = evaluator.score(state["model"])
            metrics = {"round": 0, "elapsed": _since(started), **scores.metrics}
        if record:
            fed.trainer.layout.load(state["model"])
            record.results(fed.trainer.module, job.data, scores.by_client)
    return metrics


def federation(job: Job, group: Group) -> Federation:
    """Take this rank's device and set up the engine on it."""
    config = job.config
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    device = job.devices.claim(group.local_rank)
    parts = job.module().to(device), config.task, config.local, Loader(job.data, device)
    trainer = StackedTrainer(*parts, job.liberties) if job.liberties else SerialTrainer(*parts)
    group.connect(device, config.timeout)
    return Federation(
        seed=config.seed,
        clients_per_round=job.drawn,
        system=config.system,
        schedule=config.schedule,
        server=config.server,
        planner=job.planner,
        packer=job.packer,
        trainer=trainer,
        group=group,
        stopwatch=Stopwatch(device),
    )


def _since(started: float) -> float:
    return round(time.monotonic() - started, 6)


def _introduction(job: Job, devices: list[str]) -> list[str]:
    config, data = job.config, job.data
    held_out = "".join(f", {len(split.y):,} {name}" for name, split in data.held_out.items())
    lines = [
        f"{config.algorithm.name} on {config.data.name}: {len(data.rows):,} training samples{held_out}; "
        f"{data.clients:,} clients ({config.partition.name}), {job.drawn:,} a round",
        f"model {config.model.name}, {job.packer.cost.weights:,} weights; "
        f"engine {config.engine}, pack_size {config.pack_size}",
        "; ".join(f"rank {rank} on {device}" for rank, device in enumerate(devices)),
        *job.notes,
    ]
    if config.rounds and 0 < (count := len(job.first_packs())) < len(devices):
        filling = config.system.reporting(job.drawn) // len(devices)
        advice = f"pack_size={filling} would fill them" if filling else "there are fewer clients a round than ranks"
        lines.append(
            f"warning: {len(devices)} ranks share {count} pack{'s' * (count > 1)} a round, so some idle; {advice}"
        )
    return lines
