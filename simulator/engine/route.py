"""Which way a run's steps are taken. All ranks agree on it after each exchange, and checkpoints keep it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from simulator.errors import RunError


class LeftRoute(RunError):
    """Why the run can't go on by recorded steps. What is under way must be done again, serially."""


@dataclass
class News:
    """What one rank has to tell of an exchange."""

    audited: set[str] = field(default_factory=set)
    steps: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    """Lines for the log."""


@dataclass
class Route:
    is_left: bool = False
    """Whether the run has gone over to the serial trainer for good."""
    audited: set[str] = field(default_factory=set)
    """The shapes of step that earlier exchanges have audited. Each pack audits any other, whichever rank it is on."""
    steps: Counter[str] = field(default_factory=Counter)
    """The clients' training steps, by how they were taken."""
    is_audit_due: bool = False
    """Whether the pack at hand also audits a step of a known shape."""
    news: News = field(default_factory=News)

    def note(self, line: str) -> None:
        if line not in self.news.notes:
            self.news.notes.append(line)

    def hear(self, everyones: Iterable[News], counts_steps: bool) -> None:
        for news in everyones:
            self.audited |= news.audited
            self.steps += news.steps if counts_steps else Counter()
        self.news = News()

    def saved(self) -> dict[str, Any]:
        return {"is_left": self.is_left, "audited": sorted(self.audited), "steps": dict(self.steps)}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Route":
        return cls(saved["is_left"], set(saved["audited"]), Counter(saved["steps"])) if saved else cls()

    def summary(self) -> dict[str, Any]:
        """What summary.json says of it, over what was planned."""
        shares = {way: count / self.steps.total() for way, count in self.steps.items()}
        found = {"routes": shares, "capture": "captured" in shares, "replayed_steps": shares.get("captured", 0.0)}
        return found | ({"engine": "serial", "kernels": False} if self.is_left else {})
