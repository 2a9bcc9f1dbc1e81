"""Lines for a run's log, each marked as a warning or not."""

import re
import shlex
from typing import Any

WARNING = "warning: "
"""How a warning begins. A run's page finds them in run.log by this."""
QUESTION = "question: "
"""How a line begins that only the user can settle. A run is refused with all of these at once."""
FAULT = "fault: "
"""How a line begins that names a fault with which an older run has trained. That run is scored, but can't go on."""


class Notes(list[str]):
    def info(self, text: str) -> None:
        self.append(text)

    def warn(self, text: str) -> None:
        self.append(WARNING + text)

    def trained_wrongly(self, text: str) -> None:
        self.append(FAULT + text)

    def ask(self, text: str) -> None:
        self.append(QUESTION + text)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(line for line in self if line.startswith(WARNING)))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: list[str], between: str = ", ", most: int = 8) -> str:
    return between.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def typed(key: str, value: Any) -> str:
    """A setting as it is typed in a shell. The value is a word, or a list or a dictionary of such."""

    def written(value: Any) -> str:
        if isinstance(value, dict):
            keys = (re.sub(r"([][{}():=, \\])", r"\\\1", name) for name in value)
            return (
                "{" + ",".join(f"{name}:{written(each)}" for name, each in zip(keys, value.values(), strict=True)) + "}"
            )
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return value if re.fullmatch(r"[\w.-]+", value, re.ASCII) else '"' + value.replace('"', '\\"') + '"'

    return shlex.quote(f"{key}={value if isinstance(value, str) else written(value)}")
