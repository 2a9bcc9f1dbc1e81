"""The rounds as the user watches them: a bar on a terminal, and plain lines in a log."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from simulator.errors import printable

HEADLINES = (
    "accuracy",
    "auroc",
    "f1",
    "dice",
    "iou",
    "rmse",
    "perplexity",
    "rouge_l",
    "exact_match",
    "knn_accuracy",
    "probe_accuracy",
)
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
    more = "privacy/epsilon", "privacy/epsilon_lower_bound", "stream/forgetting"
    return formatted(metrics, [*(f"{split}/{name}" for split in SPLITS for name in names), *more])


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


@contextlib.contextmanager
def bar(total: int, done: int, counts: str | None = None) -> Iterator[Callable[..., None]]:
    """Gives a function of `completed` and `description`. One that `counts` shows the time left, and stays."""
    from rich import progress

    columns: list[Any] = [progress.BarColumn(None), progress.TextColumn("{task.description}", markup=False)]
    if counts:
        columns = [counts, progress.MofNCompleteColumn(), *columns, progress.TimeRemainingColumn(compact=True), "left"]
    shown = progress.Progress(*columns, refresh_per_second=4, transient=not counts)
    task = shown.add_task("", total=total, completed=done)
    shown.start()
    shown.console.show_cursor()  # A process that is killed could not show it again.
    try:
        yield functools.partial(shown.update, task)
    finally:
        with contextlib.suppress(OSError):
            shown.stop()


class Progress(contextlib.ExitStack):
    def __init__(self, rounds: int, done: int, task: str) -> None:
        super().__init__()
        self._rounds, self._done, self._task_name = rounds, done, task
        self._latest: dict[str, Any] = {}
        has_bar = sys.stdout.isatty() and done < rounds and not _listeners
        self._bar = self.enter_context(bar(rounds, done, "round")) if has_bar else None

    def show(self, metrics: dict[str, Any]) -> None:
        if _listeners:
            _listeners[0]((metrics["round"] - self._done) / (self._rounds - self._done))
        elif self._bar is None:
            say(round_line(metrics, self._rounds, self._task_name))
        else:
            self._latest |= metrics
            self._bar(completed=metrics["round"], description=shown_scores(self._latest, self._task_name))
