"""Sizes that no run could finish with, refused before anything of that size is made. docs/configuration.md has them."""

from dataclasses import fields

import numpy as np

from simulator.choices import Custom
from simulator.config.config import MOST_PROCESSES, Config
from simulator.data.reader import Reader
from simulator.errors import require
from simulator.job.data import Population
from simulator.job.execution import Execution
from simulator.runtime.memory import require_memory

CLIENT_EPOCHS = ("local.epochs", "eval.finetune.epochs", "algorithm.personal_epochs", "algorithm.head_epochs")
LAYERS = ("model.layers", "model.depth", "task.layers", "algorithm.server_blocks", "algorithm.split")
WIDTHS = ("model.hidden", "model.width", "model.factor", "model.embedding", "task.width", "task.predictor")
MOST_LAYERS = 2000
LARGEST = {
    **dict.fromkeys((*CLIENT_EPOCHS, "local.steps", "algorithm.server_epochs", "probe.epochs"), 10**7),
    **dict.fromkeys(LAYERS, MOST_LAYERS),
    **dict.fromkeys(WIDTHS, 10**8),
    "system.over_selection": 10**9,
    "threads": 4096,
    "nprocs": MOST_PROCESSES,
}
# A plan lists every sample of every step, in several arrays of int64. This is the least that it takes for one.
PLAN_BYTES = 32


def check_settings(config: Config) -> None:
    for key, most in LARGEST.items():
        values = _values(config, key)
        shown = values[0] if len(values) == 1 else values
        require(len(values) <= MOST_LAYERS, key, "[...]", f"at most {MOST_LAYERS:,} layers, not {len(values):,}")
        require(max(values, default=0) <= most, key, shown, f"at most {most:,}")
    local = config.local
    require(local.samples_a_step < 2**63, "local.accumulate", local.accumulate, "below 2^63 / local.batch_size")


def check_round(config: Config, population: Population, execution: Execution) -> None:
    """Refuse a round that can't fit in memory. Each estimate errs on the low side."""
    if not population.has_clients:
        return
    data, cohort = population.data, population.cohort_size
    sizes, pack = data.sizes(data.trainers), min(execution.packer.size, max(cohort, 1))
    idle = () if config.rounds else tuple(key for key in CLIENT_EPOCHS if not key.startswith("eval."))
    idle += ("local.epochs",) if config.local.steps else ()
    passes = {key: sizes for key in CLIENT_EPOCHS if key not in idle}
    if config.rounds:
        passes["local.steps"] = sizes / np.maximum(np.ceil(sizes / config.local.samples_a_step), 1)
    for key, samples in passes.items():
        for count in _values(config, key) if len(samples) else ():
            size = PLAN_BYTES * count * pack * float(samples.mean())
            advice = f"Lower {key}" + (" or pack_size" if pack > 1 else "")
            require_memory(size, f"{key}={count}: the order of a pack's samples", advice)
    nodes = config.world_size / int(config.nprocs) if config.world_size and config.nprocs != "auto" else 1
    held = 4 * cohort * execution.packer.cost.weights / nodes
    if config.rounds and (rule := config.aggregator).needs_all:
        size = held + rule.working_bytes(cohort)
        require_memory(size, f"aggregator={rule.name}: comparing {cohort:,} updates", "Lower clients_per_round")
    if config.rounds and config.attack.uses("forge"):
        what = f"attack={config.attack.name}: looking at {cohort:,} updates"
        require_memory(held, what, "Lower clients_per_round")


def model_advice(config: Config) -> str:
    keys = [key for key in (*WIDTHS, *LAYERS) if _values(config, key)]
    return f"Lower {' or '.join(keys)}" if keys else f"Choose a smaller model than model={config.model.name}"


def round_advice(config: Config, has_clients: bool) -> str:
    """For what a round needs outside its packs."""
    keys = ["clients_per_round", "state_memory"] if has_clients else ["local.batch_size"]
    if _values(config, "algorithm.server_batch_size"):
        keys.insert(0, "algorithm.server_batch_size")
    return f"Lower {', '.join(keys)} or the model's size"


def data_advice(config: Config) -> str:
    """A reader's whole numbers are its sizes, apart from those that all readers have."""
    common = {field.name for field in fields(Reader)}
    keys = [f"data.{key}" for key, value in vars(config.data).items() if type(value) is int and key not in common]
    keys += ["partition.clients"] if _values(config, "partition.clients") else []
    return f"Lower {' or '.join(keys)}, or use less data" if keys else "Use less data"


def _values(config: Config, key: str) -> list[float]:
    """The numbers under a key; none if the config lacks it, or if it is an argument of the user's own class."""
    value: object = config
    for name in key.split("."):
        value = None if isinstance(value, Custom) else getattr(value, name, None)
    return [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, int | float)]
