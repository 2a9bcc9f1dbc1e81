"""One rank's federation, algorithm and state, and one round of them."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from simulator.choices import import_from
from simulator.components.dp_sgd import DpSgd
from simulator.custom import ComponentContexts, CustomComponent
from simulator.engine.batches.chunks import LARGEST_CHUNK, Splits
from simulator.engine.batches.loader import Loader
from simulator.engine.route import Route
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Layout, Weights, on_device
from simulator.federation import packing
from simulator.federation.attempts import run_round
from simulator.federation.central import Central
from simulator.federation.client_state import ClientStore
from simulator.federation.dp_sgd import PrivateFederation
from simulator.federation.federation import Federation
from simulator.federation.pipeline import UpdatePipeline
from simulator.federation.server_step import State, load_frozen
from simulator.federation.variants import Variants
from simulator.job.attacks import training_loader
from simulator.job.attributes import AttributeWatch
from simulator.job.compatibility import note_shared_batches
from simulator.job.effects import Activity
from simulator.job.job import Job
from simulator.job.model import build_model, fitted_algorithm, some_samples
from simulator.job.reference import with_reference
from simulator.job.staging import Staging
from simulator.models.building import try_out
from simulator.notes import Notes
from simulator.population.selection import Selection
from simulator.runs.checkpointer import restore
from simulator.runtime.group import Group
from simulator.runtime.memory import keep_freed_memory
from simulator.runtime.profiler import Stopwatch


class Runner:
    """It takes this rank's device, and sets the engine up on it. Close it when the job is over."""

    def __init__(self, job: Job, group: Group) -> None:
        config, population = job.config, job.population
        import_from(config.code_dir, config.live)
        torch.set_num_threads(config.threads)
        keep_freed_memory()
        device = job.devices.claim(group.local_rank)
        job.devices.platform.set_deterministic(config.deterministic)
        group.connect(device, config.timeout)
        group.together(lambda: config.precision.check_claimed(device, config.engine != "serial"), interruptible=False)
        room = packing.samples_a_pass(job.execution.packer.cost, device.type == "cpu", job.execution.pools_in_kernel)
        if config.model.language:  # Its passes are bound by reading the weights, unless they take several texts.
            room = max(room, config.local.batch_size)
        population = population.with_data(with_reference(job, group, device, min(room, LARGEST_CHUNK)))
        module = job.module()
        first = Layout(module).copy()
        self.algorithm = fitted_algorithm(config, job.data, module, Notes())
        Layout(module).load(first)
        config.task.move_to(device)
        notes = Notes()
        if group.size > 1 and not population.has_clients:
            note_shared_batches(config, notes)
        contexts = ComponentContexts(config.privacy.secret or config.seed, notes)
        loader = training_loader(config, population, device, lambda: contexts.round)
        trainer = _trainer(job, on_device(module, device), loader)
        if job.checkpoint:
            trainer.route = Route.restored(job.checkpoint.manifest.get("route", {}))
            trainer.route.is_left &= not job.execution.is_chosen_anew
        parts = config.attack, population.attackers, config.compression, config.privacy, config.aggregator
        sampler = population.sampler
        self.fed = fed = (PrivateFederation if isinstance(config.privacy, DpSgd) else Federation)(
            seed=config.seed,
            # DP-SGD takes no credit for who is drawn, so its cohorts stay those of the seed.
            sampler=replace(sampler, secret=config.privacy.secret) if sampler.poisson else sampler,
            planner=job.execution.planner,
            packer=job.execution.packer,
            trainer=trainer,
            splits=Splits(population.data, trainer.loader, room),
            clients=ClientStore(group, config.state_memory),
            group=group,
            stopwatch=Stopwatch(device),
            notes=notes,
            components=contexts,
            schedule=config.schedule,
            server=config.server,
            selection=config.selection if isinstance(config.selection, Selection) else None,
            variants=Variants(
                functools.partial(_new_module, job),
                lambda narrow: _trainer(job, narrow, trainer.loader),
                self.algorithm.keeps_features,
            ),
            pipeline=UpdatePipeline(*parts, self._on_server),
        )
        self.staging = Staging(config, fed)
        self.staging.enter(job.checkpoint.round if job.checkpoint else 0)
        if central := self.algorithm.central(config.local, trainer.module):
            fed.central = Central(fed, *central)
        self.activity = Activity(job.settings, is_first_start=not (job.checkpoint and job.checkpoint.round))
        if not config.attack.falsifies:
            self.activity.settings = [each for each in job.settings if not each.startswith("attack=")]
        if config.eval.finetune.epochs:
            self.activity.events.add("momentum")  # Those steps are no part of a round.
        if config.privacy.adds_noise and not config.data.public:
            self.activity.events.add("server data")  # Scaling, categories and class weights come from it.
        self.close = fed.clients.close
        weights = {} if job.checkpoint else trainer.layout.copy()
        self.state = (
            restore(job.checkpoint, fed)
            if job.checkpoint
            else fed.on_safe_route(lambda: self.algorithm.init(fed, weights))
        )
        """After the last complete round."""
        load_frozen(trainer.module, self.state, {})
        in_rounds = *parts, config.server, config.selection
        own = {part.group: part.own for part in in_rounds if isinstance(part, CustomComponent)}
        own |= {"algorithm": self.algorithm, "task": config.task.users_object}
        self.attributes = AttributeWatch(own, job.accepts_changes)

    @contextlib.contextmanager
    def round(self, number: int) -> Iterator[State]:
        """The block gets the state after the round. If either fails, the round leaves no trace."""
        self.fed.model = self.state["model"]
        self.staging.enter(number)

        def train() -> State:
            self.fed.begin(number)
            with self.fed.stopwatch.phase("server"):
                return self.algorithm.round(self.fed, self.state)

        state = run_round(self.fed, self.state, train)
        self.fed.end()
        self.activity.add(number, self.fed.stats, self.state, state)
        load_frozen(self.fed.trainer.module, state, self.state)
        yield state
        self.attributes.check(self.fed.group, self.fed.notes)
        self.fed.clients.commit(number)
        self.fed.components.commit()
        self.state = state

    def _on_server(self, steps: int) -> Weights:
        return self.fed.server_update(self.fed.model, steps)


def _new_module(job: Job, seed: int) -> nn.Module:
    module = build_model(replace(job.config, seed=seed), job.data, job.model.classes)
    try_out(module, some_samples(job.config, job.data, 3)[0])
    return module


def _trainer(job: Job, module: nn.Module, loader: Loader) -> Trainer:
    config, execution = job.config, job.execution
    parts = module, config.task, config.local, config.precision, loader
    if execution.captures:
        gc.collect()  # An earlier job's graphs must go now, since that frees workspaces which new ones may share.
    return StackedTrainer(*parts, execution.stacking) if execution.stacking else SerialTrainer(*parts)
