"""A job, as every rank runs it: round after round, with rank 0 keeping the record."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from simulator.config.config import to_dict
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, Diverged, Interrupted, NoClientsOnline, RunError, needs_memory
from simulator.evaluation.evaluator import Evaluator, Models, Scores
from simulator.federation.federation import Federation
from simulator.federation.server_step import FROZEN
from simulator.federation.stats import CLOCK
from simulator.job.adapter_files import has_adapters, save_adapters
from simulator.job.identity import users_objects
from simulator.job.job import Job
from simulator.job.limits import model_advice, round_advice
from simulator.job.runner import Runner
from simulator.job.steering import Steering
from simulator.models.building import saved_state
from simulator.models.parts import find_head, input_of
from simulator.models.weight_files import read_weights
from simulator.notes import Notes, counted
from simulator.runs.answers import save_answers
from simulator.runs.callbacks import CallbackFailed, Callbacks
from simulator.runs.checkpointer import Checkpointer
from simulator.runs.early_stop import EarlyStopState
from simulator.runs.folder import ANSWERS, CHECKPOINTS, MODEL, PERSONAL, PROFILE
from simulator.runs.migrate import REVISION
from simulator.runs.personal import save_personal
from simulator.runs.writer import Metrics, RunWriter
from simulator.runtime import signals
from simulator.runtime.devices import describe
from simulator.runtime.group import Group

PROFILED_ROUNDS = 3
TOTALS = ("bytes/up", "bytes/down")  # Reported for all rounds so far.


def run_rounds(assignment: tuple[Job, Path], group: Group) -> Metrics:
    """Train, writing to a run folder that the caller has claimed. Returns the last round's metrics."""
    job, folder = assignment
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.watchdog(job.config.timeout, group.rank))
        return _Training(job, folder, group, stack).run()


def score_checkpoint(job: Job, group: Group) -> Metrics:
    """Score the job's checkpoint, and write nothing."""
    with at_checkpoint(job, group) as (runner, models):
        fed = runner.fed
        metrics = Evaluator(fed, job.config.eval).score(models).metrics
        is_whole = job.checkpoint is not None and job.checkpoint.round == fed.round
        return {"round": fed.round, **{key: v for key, v in metrics.items() if is_whole or "personal" not in key}}


def probe_checkpoint(job: Job, group: Group) -> Metrics:
    """Train a linear probe on the job's checkpoint, and write nothing."""
    with at_checkpoint(job, group) as (runner, models):
        return {"round": runner.fed.round, **_probed(job, runner.fed, models.shared)}


def try_early_stop(job: Job, group: Group) -> None:
    """Refuse a metric that the run would not have, and write nothing. Only a round shows those of training."""
    with (
        signals.watchdog(job.config.timeout, group.rank),
        contextlib.closing(_runner(job, group)) as runner,
        contextlib.suppress(Diverged, NoClientsOnline),  # The run itself will record that.
    ):
        (fed := runner.fed).begin(0)
        if str(job.config.early_stop.metric).startswith("train/"):
            with runner.round(1):
                pass
        scores = Evaluator(fed, job.config.eval).score(runner.algorithm.models(fed, runner.state))
        job.config.early_stop.check_among(fed.metrics | scores.metrics)


@contextlib.contextmanager
def at_checkpoint(job: Job, group: Group) -> Iterator[tuple[Runner, Models]]:
    assert job.checkpoint is not None
    with signals.watchdog(job.config.timeout, group.rank), contextlib.closing(_runner(job, group)) as runner:
        (fed := runner.fed).begin(best := job.checkpoint.saved_round)
        runner.staging.enter(best)
        models = runner.algorithm.models(fed, runner.state)
        if best != job.checkpoint.round:  # The best round's checkpoint is gone, which leaves the global model's file.
            path = job.checkpoint.path.parents[1]
            if models.global_model == "none" or runner.state.get(FROZEN):
                raise ConfigError(f"{path}: has no checkpoint of its best round, {best}; see summary.json").by_all()
            models = replace(models, shared=_saved_weights(path, runner), personal=None, global_model="shared")
            models = replace(models, evaluate=None, adapts=False, widths=None)
        yield runner, models


def _saved_weights(folder: Path, runner: Runner) -> Weights:
    saved = read_weights(str(folder / MODEL), MODEL)
    return {name: saved.get(name, own).to(runner.fed.device) for name, own in runner.state["model"].items()}


def _runner(job: Job, group: Group) -> Runner:
    with needs_memory("the model", f"{model_advice(job.config)}, or run fewer ranks on a machine with nprocs"):
        return Runner(job, group)


@needs_memory("the linear probe", "Lower probe.batch_size, or set probe.epochs=0")
def _probed(job: Job, fed: Federation, weights: Weights) -> Metrics:
    if job.config.task.views:
        return job.config.probe.score(fed, weights, lambda module, x: module(x))
    head = find_head(fed.trainer.module, next(fed.splits.chunks("train", job.data.rows[:2]))[0], None, "model")
    return job.config.probe.score(fed, weights, lambda module, x: input_of(module, head, x)[0])


class _Training:
    def __init__(self, job: Job, folder: Path, group: Group, stack: contextlib.ExitStack) -> None:
        start = job.checkpoint
        self._job, self._folder, self._config = job, folder, job.config
        # Of the last complete round.
        self._metrics: Metrics = start.manifest["metrics"] if start else {"round": 0, "elapsed": 0.0}
        self._started = time.monotonic() - self._metrics["elapsed"]
        self._runner = stack.enter_context(contextlib.closing(_runner(job, group)))
        self._fed = fed = self._runner.fed
        fed.now = self._metrics.get(CLOCK, 0.0)
        self._evaluator = Evaluator(fed, job.config.eval)
        lines = _introduction(job, group.together(lambda: describe(fed.trainer.loader.device), interruptible=False))
        self._checkpointer = Checkpointer(
            folder / CHECKPOINTS, job.config.checkpoint, fed, lambda: self._identity, start
        )
        self._standing = (
            EarlyStopState(**start.manifest["standing"]) if start and "standing" in start.manifest else None
        )
        self._callbacks = Callbacks({} if group.rank else job.config.callbacks)
        is_watched = job.config.callbacks and not (group.rank or job.accepts_changes)
        self._steering = Steering(self._trained_objects() if is_watched else [])
        self._writer, self._has_results = None, False
        if group.rank == 0:
            writer = RunWriter(folder, job.config.rounds, self._metrics["round"], lines, job.config.task.name)
            self._writer = stack.enter_context(writer)

    def run(self) -> Metrics:
        """Train and save. Gives the last round's metrics, with the `status`."""
        with self._steering.watching():
            self._callbacks.call("on_start", to_dict(self._config) | {"run_dir": str(self._folder)}, self._folder)
        try:
            with self._logging_notes():
                outcome = self._trained()
        except RunError as error:
            error.facts = self._fed.trainer.route.summary()
            self._callbacks.tell("on_end", {"status": error.status, **self._metrics, "error": str(error)})
            raise
        self._callbacks.tell("on_end", outcome)
        return outcome

    def _trained_objects(self) -> list[object]:
        if not (own := users_objects(self._config)):
            return []
        own.pop(getattr(self._config.data, "_target_", ""), None)  # It has been read.
        made = [getattr(part, "__dict__", {}).get("own") for part in vars(self._config).values()]
        return [self._fed.trainer.module, self._runner.algorithm, *made, *own.values()]

    def _call_back(self) -> None:
        with self._steering.watching():
            self._callbacks.tell("on_round", self._metrics)
        self._steering.check()

    @contextlib.contextmanager
    def _logging_notes(self) -> Iterator[None]:
        """Those of a round that fails, of the last scores and of the probe have no later round to log them."""
        try:
            yield
        finally:
            if self._writer:
                with contextlib.suppress(RunError):
                    self._writer.notes(self._fed.notes)

    def _trained(self) -> Metrics:
        config, fed = self._config, self._fed
        remaining = range(self._metrics["round"] + 1, config.rounds + 1)
        try:
            if self._standing and self._standing.best["round"] == self._metrics["round"]:
                self._save_results(self._scores_now())  # The run may have been killed before it could.
            # The first round is not typical, so the profile starts after it.
            skipped = min(1, len(remaining) - 1) if config.profile else len(remaining)
            scores = self._rounds(remaining[:skipped], None)
            if profiled := remaining[skipped:][:PROFILED_ROUNDS]:
                with fed.stopwatch.tracing(self._folder / PROFILE / f"rank{fed.group.rank}.json"):
                    scores = self._rounds(profiled, scores)
            if (scores := self._rounds(remaining[skipped:][PROFILED_ROUNDS:], scores)) is None:
                scores = self._scores_now()
                self._metrics = {**self._metrics, **scores.metrics}
            if remaining and self._job.population.has_clients:
                self._runner.activity.judge(fed.notes)
            if self._writer:
                self._writer.notes(fed.notes)
        except (Interrupted, Diverged, NoClientsOnline, CallbackFailed):
            self._checkpoint()
            raise
        self._checkpoint()
        outcome = {
            "status": "finished" if self._metrics["round"] == config.rounds else "stopped_early",
            **(self._standing.outcome(self._metrics) if self._standing else self._metrics),
        }
        if not (self._standing or self._has_results):
            self._save_results(scores)
        if config.task.views and config.probe.epochs and fed.data.held_out:
            # It goes in the summary alone, so that the rounds' metrics don't depend on where a run has paused.
            weights = _saved_weights(self._folder, self._runner) if self._standing else self._runner.state["model"]
            outcome |= _probed(self._job, fed, weights)
        return outcome | fed.trainer.route.summary()

    def _scores_now(self) -> Scores:
        self._fed.begin(self._metrics["round"])
        return self._evaluator.score(self._runner.algorithm.models(self._fed, self._runner.state))

    def _save_results(self, scores: Scores) -> None:
        """The model comes first, so that nothing else can cost it."""
        fed, writer, self._has_results = self._fed, self._writer, True
        models = self._runner.algorithm.models(fed, self._runner.state)
        module = models.server
        if scores.model is not None:
            fed.trainer.layout.load(scores.model)
            module = fed.trainer.module
        changed = self._runner.state.get(FROZEN, {}).keys() | self._job.model.names
        weights = None if module is None else saved_state(module, changed)
        results = weights, fed.all_data, scores.by_client, fed.pipeline.attackers
        fed.group.together(lambda: writer.results(*results) if writer else None, interruptible=False)
        save_personal(self._folder / PERSONAL, fed, models)
        fed.group.together(lambda: None, interruptible=False)  # All clients' files are there.

        def save_for_users() -> None:
            if answering := getattr(fed.task, "answering", None):
                save_answers(self._folder / ANSWERS, answering, fed.data, scores.outputs)
            if has_adapters(fed.trainer.module):
                save_adapters(self._job, self._folder, None if scores.model is None else weights)

        fed.group.together(save_for_users if writer else lambda: None, interruptible=False)

    def _rounds(self, numbers: range, scores: Scores | None) -> Scores | None:
        """Run these rounds, and return the last one's scores, if any. A round that is cut short leaves no trace."""
        config, fed = self._config, self._fed
        advice = round_advice(config, self._job.population.has_clients)
        for number in numbers:
            if config.early_stop.has_stopped(self._standing, self._metrics):
                break
            scores = None
            ends_stage = self._runner.staging.is_due(number)
            scored = ends_stage or number == config.rounds or (config.eval.every and number % config.eval.every == 0)
            with needs_memory(f"round {number}", advice), self._runner.round(number) as state:
                metrics = fed.metrics | {key: fed.metrics[key] + self._metrics.get(key, 0) for key in TOTALS}
                if scored:
                    with fed.stopwatch.phase("evaluate", whole=True):
                        scores = self._evaluator.score(models := self._runner.algorithm.models(fed, state))
                        if ends_stage:
                            metrics |= self._stage_scores(models)
                    metrics |= scores.metrics
            elapsed = round(time.monotonic() - self._started, 6)
            self._metrics = {"round": number, "elapsed": elapsed, **metrics, **fed.stopwatch.lap()}
            if self._writer:
                self._writer.notes(fed.notes)
                self._writer.round(self._metrics)
            if scored:
                self._standing = config.early_stop.judged(self._standing, self._metrics)
            is_best = self._standing is not None and self._standing.best is self._metrics
            # The last round is saved before the callbacks run, which may fail.
            is_last = number == config.rounds
            if is_best or is_last or self._checkpointer.is_due(number):
                self._checkpoint()
            if scores and (is_best or (is_last and not self._standing)):
                self._save_results(scores)
            if config.callbacks:  # One may end the run by raising, and all ranks then stop after this round.
                fed.group.together(self._call_back, interruptible=False)
        return scores

    def _stage_scores(self, models: Models) -> dict[str, float]:
        evaluator = Evaluator(self._fed, replace(self._config.eval, metrics=()))
        return self._runner.staging.scores(lambda: evaluator.score(models).metrics, self._runner.algorithm.is_personal)

    def _checkpoint(self) -> None:
        with self._fed.stopwatch.phase("checkpoint"), needs_memory("a checkpoint", model_advice(self._config)):
            more: dict[str, Any] = {"standing": vars(self._standing)} if self._standing else {}
            more["route"] = self._fed.trainer.route.saved()
            more |= {"unsaved": unsaved} if (unsaved := self._runner.attributes.unsaved) else {}
            self._checkpointer.save(
                self._runner.state, self._metrics, more, lambda: self._writer.sync() if self._writer else None
            )

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        job = self._job
        where = {"device": job.devices.kind, "world_size": self._fed.group.size}
        where["revision"] = job.checkpoint.revision if job.checkpoint else REVISION
        where["kernels"] = job.execution.uses_kernels
        what = {
            "data": job.population.fingerprint(),
            "scaling": job.data.plain_scaling(),
            "model": job.model.hash,
            **job.made_by.record(),
        }
        return {"config": to_dict(job.config), **where, **what}


def _introduction(job: Job, devices: list[str]) -> Notes:
    config, data, population = job.config, job.data, job.population
    held_out = "".join(f", {len(split.y):,} {name}" for name, split in data.held_out.items())
    cohort, engine = "pooled", ""
    if population.has_clients:
        cohort = f"{population.sampler.clients_per_round:,} a round"
        engine = f"; engine {config.engine}, pack_size {config.pack_size}"
        engine += ", steps captured" if job.execution.captures else ""
        engine += ", compiled kernels" if job.execution.uses_kernels else ""
    lines = Notes()
    lines.info(
        f"{config.algorithm.name} on {config.data.name}: {len(data.rows):,} training samples{held_out}; "
        f"{data.clients:,} clients ({config.partition.name}), {cohort}"
    )
    lines.info(
        f"model {config.model.name}, {job.execution.packer.cost.weights:,} weights, {config.precision.name}{engine}"
    )
    lines += ["; ".join(f"rank {rank} on {device}" for rank, device in enumerate(devices)), *job.notes]
    packs = -(-population.cohort_size // job.execution.packer.size)
    if config.rounds and population.has_clients and 0 < packs < len(devices):
        filling = population.cohort_size // len(devices)
        advice = f"pack_size={filling} would fill them" if filling else "there are fewer clients a round than ranks"
        lines.warn(f"{len(devices)} ranks share {counted(packs, 'pack')} a round, so some idle; {advice}")
    return lines
