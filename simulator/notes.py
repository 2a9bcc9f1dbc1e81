"""Lines for a run's log, each marked as a warning or not."""

WARNING = "warning: "
"""How a warning begins. A run's page finds them in run.log by this."""
QUESTION = "question: "
"""How a line begins that only the user can settle. A run is refused with all of these at once."""


class Notes(list[str]):
    def info(self, text: str) -> None:
        self.append(text)

    def warn(self, text: str) -> None:
        self.append(WARNING + text)

    def ask(self, text: str) -> None:
        self.append(QUESTION + text)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(line for line in self if line.startswith(WARNING)))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
