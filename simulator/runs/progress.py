"""The rounds as the user watches them: a bar on a terminal, and plain lines in a log."""

import contextlib
import os
import sys
from typing import Any

from simulator.errors import printable

HEADLINES = ("accuracy", "auroc", "f1", "rmse", "perplexity", "knn_accuracy", "probe_accuracy")
SHOWN = ("train/loss", *(f"{split}/{score}" for split in ("test", "val", "personal", "unseen") for score in HEADLINES))
SHOWN += ("privacy/epsilon",)


def say(text: str) -> None:
    """Print. A run outlives its terminal or pipe, since run.log has the same lines."""
    try:
        print(printable(text, "\n"), flush=True)
    except UnicodeEncodeError:
        say(text.encode("ascii", "backslashreplace").decode())
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def round_line(metrics: dict[str, Any], rounds: int) -> str:
    return f"round {metrics['round']}/{rounds}  {shown_scores(metrics)}  {metrics['elapsed']:.1f} s"


def shown_scores(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{key} {metrics[key]:.4f}" for key in SHOWN if metrics.get(key) is not None)


class Progress:
    def __init__(self, rounds: int, done: int) -> None:
        self._rounds = rounds
        self._latest: dict[str, Any] = {}
        self._bar = None
        if sys.stdout.isatty() and done < rounds:
            from rich import progress

            self._bar = progress.Progress(
                "round",
                progress.MofNCompleteColumn(),
                progress.BarColumn(None),
                "{task.description}",
                progress.TimeRemainingColumn(compact=True),
                "left",
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()
            # A rank that is killed could not show it again.
            self._bar.console.show_cursor()

    def show(self, metrics: dict[str, Any]) -> None:
        if self._bar is None:
            say(round_line(metrics, self._rounds))
        else:
            self._latest |= metrics
            self._bar.update(self._task, completed=metrics["round"], description=shown_scores(self._latest))

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
