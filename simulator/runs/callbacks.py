"""The user's own code at a run's start, after each round and at its end. It runs on rank 0."""

import copy
from pathlib import Path
from typing import Any

from simulator.choices import Custom, locate
from simulator.errors import ConfigError, nearest

EVENTS = ("on_start", "on_round", "on_end")


class Callback:
    """Any object with one or more of these methods is a callback."""

    def on_start(self, config: dict[str, Any], run_dir: Path) -> None:
        """Also when a run is resumed."""

    def on_round(self, metrics: dict[str, Any]) -> None:
        """Gets the round's line of metrics.jsonl."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """Gets the `status` and the last metrics. The model is saved by then; summary.json and the page follow."""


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
        self._made = []
        for name, own in settings.items():
            arguments = {key: value for key, value in own.items() if key != "_target_"}
            self._made.append(Custom(own["_target_"], arguments).instantiate(f"callbacks.{name}"))
            _check_methods(name, self._made[-1])

    def call(self, event: str, *arguments: Any) -> None:
        for callback in self._made:
            if method := getattr(callback, event, None):
                method(*copy.deepcopy(arguments))
