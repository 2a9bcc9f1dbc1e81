"""The rounds as the user watches them: a bar on a terminal, and plain lines in a log."""

import sys
from typing import Any

SHOWN = ("train/loss", "test/accuracy", "val/accuracy")


def round_line(metrics: dict[str, Any], rounds: int) -> str:
    return f"round {metrics['round']}/{rounds}  {_scores(metrics)}  {metrics['elapsed']:.1f} s"


def _scores(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{key} {metrics[key]:.4f}" for key in SHOWN if metrics.get(key) is not None)


class Progress:
    def __init__(self, rounds: int, done: int = 0) -> None:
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
            print(round_line(metrics, self._rounds), flush=True)
        else:
            self._latest |= metrics
            self._bar.update(self._task, completed=metrics["round"], description=_scores(self._latest))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
