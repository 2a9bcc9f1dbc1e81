"""What the ranks put into a checkpoint, and take out of one.

Client state is saved in generations. Each holds the clients that changed since the one before, and absorbs older ones
that are not much larger. So a checkpoint's average cost follows what changed, and the generations stay few.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from simulator.choices import Count, Whole
from simulator.custom import HOST
from simulator.errors import RunError, system_errors
from simulator.federation.client_state import ClientStore
from simulator.federation.federation import Federation
from simulator.federation.server_step import FROZEN as CHANGED_FROZEN, State
from simulator.models.building import frozen_parameters
from simulator.models.tying import named_aliases
from simulator.runs import checkpoints, migrate
from simulator.runs.checkpoints import SERVER, Checkpoint
from simulator.runtime import signals

FROZEN = "frozen.safetensors"
AUTOMATIC_SECONDS = 60
# What one file of client state may hold, which bounds the memory to write or read it.
FILE_BYTES, FILE_TENSORS = 64 * 2**20, 50_000


@dataclass(frozen=True)
class CheckpointConfig:
    every: Whole | Literal["auto"]
    keep: Count


class Checkpointer:
    """Every rank has one, and makes the same calls on it. `identity` says what is trained, and on which data."""

    def __init__(
        self,
        root: Path,
        settings: CheckpointConfig,
        fed: Federation,
        identity: Callable[[], dict[str, Any]],
        start: Checkpoint | None,
    ) -> None:
        self._root, self._settings, self._fed, self._identity = root, settings, fed, identity
        self._saved_round = start.round if start else -1
        self._saved_at = fed.group.clock
        self._generations: list[dict[str, Any]] = start.manifest["clients"] if start else []
        self._checksums: dict[str, str] = dict(start.manifest["files"]) if start else {}

    def is_due(self, round_number: int) -> bool:
        every = self._settings.every
        if every == "auto":
            return self._fed.group.clock - self._saved_at >= AUTOMATIC_SECONDS
        return every > 0 and round_number % every == 0

    def save(self, state: State, metrics: dict[str, Any], more: dict[str, Any], before: Callable[[], None]) -> None:
        """Save the round of `metrics` and `more` for its manifest, unless that is done. Rank 0 first calls `before`."""
        group, number = self._fed.group, metrics["round"]
        if number == self._saved_round:
            return
        if self._fed.clients.in_use:
            self._add_generation(number)

        def write() -> None:
            if group.rank == 0:
                before()
                self._commit(state, {"round": number, "metrics": metrics, **more})

        group.together(write, interruptible=False)
        self._saved_round, self._saved_at = number, group.clock

    def _add_generation(self, number: int) -> None:
        group, store = self._fed.group, self._fed.clients
        older = list(self._generations)
        count = sum(group.gather(store.count_since(self._saved_round)))
        if not count:
            return
        while older and older[-1]["count"] <= 2 * count:
            count += older.pop()["count"]
        since = older[-1]["round"] if older else -1

        def write() -> tuple[int, dict[str, str]]:
            files: dict[str, str] = {}
            for part, content in enumerate(_client_files(store, since)):
                files |= checkpoints.write_shared(
                    self._root, f"clients-{number:06d}-{group.rank}-{part}.safetensors", content
                )
            return store.count_since(since), files

        counts, written = zip(*group.together(write, interruptible=False), strict=True)
        files = {name: checksum for own in written for name, checksum in own.items()}
        self._checksums |= files
        self._generations = [*older, {"round": number, "count": sum(counts), "files": list(files)}]

    def _commit(self, state: State, progress: dict[str, Any]) -> None:
        trainer = self._fed.trainer
        if FROZEN not in self._checksums:
            frozen = {name: p.cpu().contiguous().clone() for name, p in frozen_parameters(trainer.module).items()}
            if frozen:
                self._checksums |= checkpoints.write_shared(self._root, FROZEN, safetensors.torch.save(frozen))
        names = [FROZEN] if FROZEN in self._checksums else []
        names += [name for each in self._generations for name in each["files"]]
        self._checksums = {name: self._checksums[name] for name in names}
        for name in names:
            if not (self._root / checkpoints.SHARED / name).exists():
                raise RunError(f"rank 0 can't see {name} in {self._root}: all nodes must share the run folder")
        tensors: dict[str, Tensor] = {}
        manifest = {**progress, **self._identity(), "files": self._checksums}
        manifest |= {"clients": self._generations, "state": encode(state, tensors, trainer.loader.device)}
        if self._fed.components.states:
            manifest["parts"] = encode(self._fed.components.states, tensors, HOST, "parts")
        checkpoints.commit(self._root, manifest, safetensors.torch.save(tensors))
        checkpoints.prune(self._root, self._settings.keep)


def _client_files(store: ClientStore, since: int) -> Iterator[bytes]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for client, record in store.changed_since(since):
        signals.beat()
        tensors |= {f"{client}/{name}": tensor for name, tensor in safetensors.torch.load(record).items()}
        size += len(record)
        if size >= FILE_BYTES or len(tensors) >= FILE_TENSORS:
            yield safetensors.torch.save(tensors)
            tensors, size = {}, 0
    if tensors:
        yield safetensors.torch.save(tensors)


def restore(checkpoint: Checkpoint, fed: Federation) -> State:
    """Load the state of this rank's clients, whichever ranks saved them, and the components'. Return the server's."""
    for generation in checkpoint.manifest["clients"]:
        for name in generation["files"]:
            signals.beat()
            clients: dict[int, dict[str, Tensor]] = defaultdict(dict)
            with safetensors.safe_open(checkpoint.file(name), "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dictionary)
                    client, _, rest = key.partition("/")
                    if fed.clients.hosts(int(client)):
                        clients[int(client)][rest] = file.get_tensor(key)
            fed.clients.put(
                {client: safetensors.torch.save(kept) for client, kept in clients.items()}, generation["round"]
            )
    tensors = safetensors.torch.load_file(checkpoint.file(SERVER))
    if "parts" in checkpoint.manifest:
        fed.components.states = decode(checkpoint.manifest["parts"], tensors, HOST)
    state = dict(decode(checkpoint.manifest["state"], tensors, fed.trainer.loader.device))
    stale = named_aliases(fed.trainer.module).keys() & state["model"].keys()
    return migrate.without_aliases(state, stale) if stale else state


def model_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The global model's weights and frozen parameters, by their names in the module."""
    with system_errors(f"can't read {checkpoint.path}", "All nodes must share the run folder"):
        server = safetensors.torch.load_file(checkpoint.file(SERVER))
        frozen = safetensors.torch.load_file(checkpoint.file(FROZEN)) if FROZEN in checkpoint.manifest["files"] else {}
    prefixes = "model/", f"{CHANGED_FROZEN}/"
    return frozen | {name.partition("/")[2]: t for name, t in server.items() if name.startswith(prefixes)}


def encode(value: Any, tensors: dict[str, Tensor], device: torch.device, path: str = "") -> Any:
    """Adds the tensors to `tensors`, named by their paths, such as `model/head.weight`."""

    def below(key: object, item: Any) -> Any:
        return encode(item, tensors, device, f"{path}/{key}" if path else str(key))

    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        on_host = value.dtype == torch.float64 or value.device.type != device.type
        return {"host_tensor" if on_host else "tensor": path}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        (name,) = encode(torch.from_numpy(np.array(value)), tensors, device, path).values()
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return {type(value).__name__: [below(place, item) for place, item in enumerate(value)]}
    if isinstance(value, dict) and all(type(key) in (str, int) or isinstance(key, np.integer) for key in value):
        return {"dict": [[key if type(key) is str else int(key), below(key, item)] for key, item in value.items()]}
    raise RunError(
        f"the server state holds a {type(value).__name__} at '{path}', which a checkpoint can't keep: "
        "use tensors, arrays, numbers, text, lists and dictionaries"
    )


def decode(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("tensor", "host_tensor"):
        # A copy is aligned as every other tensor is, and kernels may round by alignment.
        return tensors[content].to(device if kind == "tensor" else "cpu", copy=True)
    if kind in ("array", "scalar"):
        array = tensors[content].numpy().copy()
        return array if kind == "array" else array[()]
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {key: decode(item, tensors, device) for key, item in content}
    items = [decode(item, tensors, device) for item in content]
    return tuple(items) if kind == "tuple" else items
