"""What the reading of data needs to know of the run that it is for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from simulator.notes import FAULT, Notes


@dataclass(frozen=True)
class Purpose:
    count_inputs: Callable[[], int] = field(default=functools.partial(int, 1), compare=False)
    """How many arguments the model needs. Finding out builds it."""
    mends_data: bool = True
    """False for an old run that is resumed or scored, whose data must stay as it was read then."""
    task: str = "auto"
    """The task that the config asks for."""
    encoding: dict[str, Any] = field(default_factory=dict)
    """What a trained model's features stand for, if the data is read for one."""
    is_private: bool = False
    """Whether the model's form must tell nothing of the clients' data."""
    takes_ids: bool = True
    """Whether the model may look tokens up. Any other needs them counted."""

    def mends(self, fault: str, remedy: str, notes: Notes) -> bool:
        """Whether to mend a fault in the data, which is noted either way. An older run has trained with it."""
        notes.append(f"{fault}, so {remedy}" if self.mends_data else FAULT + fault)
        return self.mends_data


NEW_RUN = Purpose()
