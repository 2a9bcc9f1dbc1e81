"""Running from a script or a notebook."""

import contextlib
import json
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from simulator import randomness
from simulator.choices import LIVE, Live, import_from
from simulator.cli import commands
from simulator.cli.launchers import launcher_here
from simulator.cli.main import configure
from simulator.cli.predict import predictions_of
from simulator.config import catalog
from simulator.config.config import Config
from simulator.errors import ConfigError, Interrupted
from simulator.job.adapter_files import has_adapters, on_first_base
from simulator.job.job import Job
from simulator.job.model import fitted_algorithm
from simulator.models import building
from simulator.models.weight_files import read_weights
from simulator.notes import Notes
from simulator.runs import folder
from simulator.runs.callbacks import CallbackFailed
from simulator.runs.summary import read_metrics
from simulator.runtime.platforms import keeping_determinism


@dataclass(frozen=True)
class Result:
    """What `run` returns: the model, the metrics of every round, the summary and the run's folder."""

    model: nn.Module | None
    """A new module on the CPU with the weights of model.safetensors, in evaluation mode; None for `local`.
    It takes encoded and scaled features. For raw samples, use `predict`."""
    metrics: list[dict[str, Any]]
    """One for each round, as in metrics.jsonl."""
    summary: dict[str, Any]
    run_dir: Path
    _config: Config = field(repr=False, compare=False)

    def predict(self, rows: Any, *, client: object = None, probabilities: bool = False) -> np.ndarray:
        """The model's answer for each raw row, text, picture or array, in the labels' own names or units.

        `client` takes that client's own model. `probabilities` gives those of the classes in `summary["labels"]`.
        """
        with _leaving_no_trace():
            found = predictions_of(self._config, self.run_dir, rows, client)
        if not probabilities:
            return found.values
        if found.probabilities is None:
            raise ConfigError(f"probabilities: the task {self._config.task.name} has none")
        return found.probabilities


def run(
    overrides: str | Sequence[str] = (),
    *,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    data: Any = None,
    algorithm: Any = None,
    task: Any = None,
    partition: Any = None,
    stream: Any = None,
    selection: Any = None,
    server: Any = None,
    aggregator: Any = None,
    attack: Any = None,
    compression: Any = None,
    loss: Callable[..., torch.Tensor] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    metrics: Mapping[str, Callable[[np.ndarray, np.ndarray], float]] | None = None,
    callbacks: Sequence[Any] = (),
    config_dir: str | Path | None = None,
) -> Result:
    """Train as the command would, in this process unless `nprocs` says otherwise.

    Raises ConfigError or RunError. A callback's exception keeps its own class too, so that Optuna can prune.
    `data` is (x, y) or (x, y, client), a dictionary of arrays with an npz file's names, a map-style Dataset, or a
    dictionary of those for train, val and test. A `model` that is a module starts from its weights and is left alone.
    """
    if threading.current_thread() is not threading.main_thread():
        raise ConfigError("simulator.run: must be called on the main thread, which alone gets signals")
    if not isinstance(callbacks, list | tuple) or not isinstance(metrics or {}, Mapping):
        raise ConfigError("simulator.run: callbacks must be a list, and metrics a dictionary of functions by name")
    chosen = {"model": model, "data": data, "algorithm": algorithm, "task": task}
    chosen |= {"partition": partition, "stream": stream, "selection": selection, "server": server}
    chosen |= {"aggregator": aggregator, "attack": attack, "compression": compression}
    given = chosen | {"loss": loss, "collate": collate}
    given |= {f"callback{number}": each for number, each in enumerate(callbacks)}
    given |= {f"metrics.{name}": function for name, function in (metrics or {}).items()}
    live = {LIVE + name: Live(name, value, name != "data") for name, value in given.items() if value is not None}
    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    if words and "=" not in words[0] and words[0][0] != "~":
        raise ConfigError(f"{words[0]}: expected KEY=VALUE")
    for name, value in chosen.items():
        if value is not None:
            if any(word.startswith(f"{name}=") and word != f"{name}=custom" for word in words):
                raise ConfigError(f"{name}: is given both as an object and in the overrides")
            words += [f"{name}=custom", f"{name}._target_={LIVE}{name}"]
    words += [f"task.loss={LIVE}loss"] if loss is not None else []
    words += [f"data.collate={LIVE}collate"] if collate is not None else []
    words += [f"callbacks.python{number}._target_={LIVE}callback{number}" for number in range(len(callbacks))]

    prepared: list[tuple[Job, nn.Module]] = []
    with _leaving_no_trace(), catalog.users_folder(config_dir), launcher_here() as launcher:
        (config,) = launcher.configure(["nprocs=1", *words] if launcher.spawns else words, configure).values()
        scores = tuple(dict.fromkeys([*config.eval.metrics, *(f"{LIVE}metrics.{name}" for name in metrics or ())]))
        config = replace(config, live=live, eval=replace(config.eval, metrics=scores))
        try:
            path = commands.train(launcher, config, lambda job: prepared.append((job, _saved_module(job))))
        except Interrupted as error:
            raise KeyboardInterrupt(str(error)) from None
        except CallbackFailed as error:
            raise error.original() from None
        (job, module), trained = prepared[0], None
        if (file := path / folder.MODEL).exists() and has_adapters(module):
            trained = on_first_base(job, read_weights(str(file), str(file)))
        elif file.exists():
            module.load_state_dict(read_weights(str(file), str(file)))
            trained = building.unwrapped(module).eval()
    return Result(trained, read_metrics(path), json.loads((path / folder.SUMMARY).read_bytes()), path, job.config)


def _saved_module(job: Job) -> nn.Module:
    """The kind of module whose weights the run saves: the clients', unless the server trains another."""
    import_from(job.config.code_dir, job.config.live)
    module = job.module()
    central = fitted_algorithm(job.config, job.data, module, Notes()).central(job.config.local, module)
    return central[1] if central else module


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keep the caller's generators and torch's settings."""
    generators = randomness.global_states(with_torch=True)
    threads = torch.get_num_threads()
    try:
        with torch.enable_grad(), keeping_determinism():
            yield
    finally:
        import_from(None)
        randomness.restore_globals(generators)
        torch.set_num_threads(threads)
