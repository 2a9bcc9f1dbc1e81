"""The rounds as the user watches them: a bar on a terminal, and plain lines in a log."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from simulator.errors import printable

HEADLINES = ("accuracy", "auroc", "f1", "dice", "iou", "rmse", "perplexity", "knn_accuracy", "probe_accuracy")
SPLITS = ("test", "val", "personal", "unseen")

_listeners: list[Callable[[float], None]] = []


def hand_over(listener: Callable[[float], None]) -> None:
    """From now on this process prints nothing of its runs. `listener` hears what share of its work a run has done."""
    _listeners[:] = [listener]


def headlines(keys: Iterable[str], task: str) -> tuple[str, ...]:
    """The scores to show of a run with these metrics. With the user's own task, they are the user's."""
    if task != "custom":
        return HEADLINES
    found = (name for split, _, name in (key.partition("/") for key in keys) if split in SPLITS)
    return tuple(dict.fromkeys(name for name in found if name != "loss"))


def headline_scores(metrics: dict[str, Any], task: str) -> list[str]:
    names = headlines(metrics, task)
    return formatted(metrics, [*(f"{split}/{name}" for split in SPLITS for name in names), "privacy/epsilon"])


def formatted(metrics: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{key} {metrics[key]:.4f}" for key in keys if metrics.get(key) is not None]


def say(text: str) -> None:
    """Print. A run outlives its terminal or pipe, since run.log has the same lines."""
    if _listeners:
        return
    try:
        print(printable(text, "\n"), flush=True)
    except UnicodeEncodeError:
        say(text.encode("ascii", "backslashreplace").decode())
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def round_line(metrics: dict[str, Any], rounds: int, task: str) -> str:
    return f"round {metrics['round']}/{rounds}  {shown_scores(metrics, task)}  {metrics['elapsed']:.1f} s"


def shown_scores(metrics: dict[str, Any], task: str) -> str:
    return printable("  ".join([*formatted(metrics, ["train/loss"]), *headline_scores(metrics, task)]))


class Progress:
    def __init__(self, rounds: int, done: int, task: str) -> None:
        self._rounds, self._done, self._task_name = rounds, done, task
        self._latest: dict[str, Any] = {}
        self._bar = None
        if sys.stdout.isatty() and done < rounds and not _listeners:
            from rich import progress

            self._bar = progress.Progress(
                "round",
                progress.MofNCompleteColumn(),
                progress.BarColumn(None),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeRemainingColumn(compact=True),
                "left",
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()
            # A rank that is killed could not show it again.
            self._bar.console.show_cursor()

    def show(self, metrics: dict[str, Any]) -> None:
        if _listeners:
            _listeners[0]((metrics["round"] - self._done) / (self._rounds - self._done))
        elif self._bar is None:
            say(round_line(metrics, self._rounds, self._task_name))
        else:
            self._latest |= metrics
            scores = shown_scores(self._latest, self._task_name)
            self._bar.update(self._task, completed=metrics["round"], description=scores)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
