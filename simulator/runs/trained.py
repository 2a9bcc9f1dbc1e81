"""What a model was trained on: the description of its data, and a hash of each sample."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
from torch import Tensor

from simulator.data.description import KEY, Description
from simulator.errors import ConfigError, one_line, refusing
from simulator.runs import folder
from simulator.runs.files import replace_file


@dataclass(frozen=True)
class Trained:
    description: Description
    keys: np.ndarray | None = None
    """Of the run's own training samples, if they are recorded."""
    earlier: tuple[np.ndarray, ...] = ()
    """Those of each run that its first weights came from."""
    clients: np.ndarray | None = None

    @property
    def all_keys(self) -> tuple[np.ndarray, ...]:
        return self.earlier if self.keys is None else (self.keys, *self.earlier)

    def save(self, run: Path) -> None:
        arrays: dict[str, Any] = {"description": np.frombuffer(self.description.text().encode(), np.uint8)}
        arrays |= {f"earlier{number}": keys for number, keys in enumerate(self.earlier)}
        arrays |= {name: own for name, own in (("keys", self.keys), ("clients", self.clients)) if own is not None}
        np.savez(content := io.BytesIO(), **arrays)
        replace_file(run / folder.TRAINED, content.getvalue())

    @classmethod
    def of_run(cls, run: Path) -> "Trained | None":
        """None for a run of a version before 0.3."""
        if not (path := run / folder.TRAINED).exists():
            return None
        with refusing(f"{path}: is damaged", advice="Delete it to have it made anew"), np.load(path) as arrays:
            earlier = tuple(arrays[name] for name in arrays if name.startswith("earlier"))
            description = Description(**json.loads(arrays["description"].tobytes()))
            return cls(description, arrays.get("keys"), earlier, arrays.get("clients"))

    @classmethod
    def of_weights(cls, name: str) -> "Trained | None":
        """None for a file that no run has written. One that can't be read is refused when its weights are loaded."""
        path = Path(name).expanduser()
        try:
            with safetensors.safe_open(path, "np") as file:
                text = (file.metadata() or {}).get(KEY)
            description = Description(**json.loads(text)) if text else _from_files_beside(path)
        except (safetensors.SafetensorError, OSError):
            return None
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path}: the description of its data is damaged ({one_line(error)})") from None
        if description is None:
            return None
        of_run = cls.of_run(path.parent)
        return of_run if of_run and of_run.description == description else cls(description)


def _from_files_beside(path: Path) -> Description | None:
    """Before 0.3, a run kept these apart from its weights."""
    if path.name != folder.MODEL or not folder.holds_run(run := path.parent):
        return None
    scaling, encoding = (
        json.loads(file.read_bytes()) if file.exists() else None
        for file in (run / folder.SCALING, run / folder.ENCODING)
    )
    return Description(scaling, encoding or {}, folder.summary_of(run).get("labels", []), {})


def model_file(tensors: dict[str, Tensor], description: Description) -> bytes:
    """A safetensors file. Its header is written here, since the library puts metadata in another order each time."""
    content = memoryview(safetensors.torch.save(tensors))
    end = 8 + int.from_bytes(content[:8], "little")
    metadata = {"__metadata__": {"format": "pt", KEY: description.text()}}
    header = json.dumps(metadata | json.loads(bytes(content[8:end])), separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, content[end:]])
