"""The user's own code at a run's start, after each round and at its end. It runs on rank 0."""

import contextlib
import copy
import pickle
import traceback
from pathlib import Path
from typing import Any

from simulator.choices import Custom, locate
from simulator.errors import ConfigError, RunError, nearest

EVENTS = ("on_start", "on_round", "on_end")


class Callback:
    """Any object with one or more of these methods is a callback."""

    def on_start(self, config: dict[str, Any], run_dir: Path) -> None:
        """Also when a run is resumed."""

    def on_round(self, metrics: dict[str, Any]) -> None:
        """Gets the round's line of metrics.jsonl, less what is null there, as the loss is if nobody has trained."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """Gets the `status` and the last metrics. The model is saved by then; summary.json and the page follow."""


class CallbackFailed(RunError):
    """It carries what a callback has raised, also to another process, for `simulator.run` to raise again."""

    def __init__(self, message: str, raised: Exception | bytes) -> None:
        super().__init__(message)
        self._raised = raised

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        pickled = b""
        with contextlib.suppress(Exception):
            pickled = self._raised if isinstance(self._raised, bytes) else cloudpickle.dumps(self._raised)
        return CallbackFailed, (str(self), pickled), {"agreed": self.agreed}

    def original(self) -> Exception:
        """The callback's exception, as a RunError too, so that a handler of either catches it.

        It is this one, if that can't be rebuilt.
        """
        with contextlib.suppress(Exception):
            raised = pickle.loads(self._raised) if isinstance(self._raised, bytes) else self._raised
            kind, reduced = type(raised), raised.__reduce__()
            bases = (RunError,) if kind is Exception else (kind, RunError)
            both: Exception = type(kind.__name__, bases, {"__reduce__": lambda _: reduced})(*reduced[1])
            vars(both).update(vars(raised))
            both.args = raised.args
            return both.with_traceback(raised.__traceback__)
        return self


def check(settings: dict[str, Any]) -> None:
    """Find each callback without making it, since that may open a connection."""
    for name, own in settings.items():
        if not isinstance(own, dict) or not isinstance(own.get("_target_"), str):
            raise ConfigError(f"callbacks.{name}: needs a class, as in callbacks.{name}._target_=my_module.Logger")
        target = locate(own["_target_"], f"callbacks.{name}._target_")
        if not hasattr(target, "__code__"):
            _check_methods(name, target)


def _check_methods(name: str, target: Any) -> None:
    methods = [method for method in dir(target) if method.startswith("on_")]
    if unknown := [method for method in methods if method not in EVENTS]:
        raise ConfigError(f"callbacks.{name}: {unknown[0]} would never be called. {nearest(unknown[0], EVENTS)}")
    if not methods:
        raise ConfigError(f"callbacks.{name}: has none of the methods {', '.join(EVENTS)}")


class Callbacks:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._made = {}
        for name, own in settings.items():
            arguments = {key: value for key, value in own.items() if key != "_target_"}
            self._made[name] = Custom(own["_target_"], arguments).instantiate(f"callbacks.{name}")
            _check_methods(name, self._made[name])

    def tell(self, event: str, metrics: dict[str, Any]) -> None:
        """Trackers take numbers only."""
        self.call(event, {key: value for key, value in metrics.items() if value is not None})

    def call(self, event: str, *arguments: Any) -> None:
        for name, callback in self._made.items():
            try:
                if method := getattr(callback, event, None):
                    method(*copy.deepcopy(arguments))
            except RunError:
                raise
            except Exception as error:
                account = "".join(traceback.format_exception(error)).rstrip()
                raise CallbackFailed(f"callbacks.{name} failed in {event}:\n{account}", error) from None
