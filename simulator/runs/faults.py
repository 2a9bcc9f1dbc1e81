"""Runs that an earlier release trained wrongly, or may have, as far as their folders tell. CHANGELOG.md lists them."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from simulator.data.tables.delimited import NUMBER
from simulator.runs import checkpoints, folder


class Fault(NamedTuple):
    what: str
    is_certain: bool
    """Such a run doesn't go on. Otherwise that depends on the user's code, and it goes on with today's arithmetic."""


def fault_of(path: Path, config: dict[str, Any], summary: dict[str, Any]) -> Fault | None:
    """A run is known by the revision that it began with, which it keeps."""
    if summary.get("revision", 1) > 2:
        return None
    manifest: dict[str, Any] = {}
    for each in checkpoints.committed(path / folder.CHECKPOINTS):
        with contextlib.suppress(checkpoints.Damaged):
            manifest = manifest or checkpoints.Checkpoint.read(each).manifest
    if manifest or "revision" in summary:
        revision = (manifest or summary).get("revision", 1)
    elif summary.get("versions", {}).get("fedstack") == "0.1.0":
        revision = 2 if "kernels" in summary else 1  # Both releases call themselves so.
    else:
        return None
    faults = list(_of_both_releases(config)) if revision <= 2 else []
    return next(iter([*faults, *(_of_first_release(path, config, manifest) if revision == 1 else ())]), None)


def _of_both_releases(config: dict[str, Any]) -> Iterator[Fault]:
    algorithm = config["algorithm"]
    if algorithm["name"] == "heterofl" and 1 not in algorithm["widths"]:
        yield Fault("HeteroFL scaled by a width that no client had", True)
    data, model = config["data"], config["model"]["name"]
    if data["name"] == "huggingface" and data.get("text") and model in ("mlp", "linear"):
        yield Fault("its model took token ids for magnitudes", True)


def _of_first_release(path: Path, config: dict[str, Any], manifest: dict[str, Any]) -> Iterator[Fault]:
    """The certain ones come first."""
    data, algorithm = config["data"], config["algorithm"]["name"]
    if data["name"] == "huggingface" and all(data.get(key) for key in ("text", "label", "tokenizer")):
        yield Fault("its texts had no attention masks and no closing tokens", True)
    if config["task"].get("loss") and "target_shift" in (manifest.get("scaling") or ()):
        yield Fault("task.loss got standardised targets", True)
    if algorithm == "moon" and config["precision"]["name"] == "apex":
        yield Fault("MOON trained as FedAvg under Apex", True)
    if data["name"] == "csv" and _has_data_for_names(path, str(data["label"])):
        yield Fault("its table's first row was taken for a header", True)
    shape = manifest.get("data", {}).get("sample shape", ())
    if data["augment"] not in ("none", []) and len(shape) == 3 and shape[2] <= 4 < shape[0]:
        yield Fault("data.augment worked along the wrong axes", True)
    if algorithm == "custom":
        yield Fault("a loss= that mixes samples counted the padding, and only=[] trained every weight", False)
    if manifest.get("device") == "npu" and config["model"]["name"] == "custom":
        yield Fault("tied weights came untied", False)
    with contextlib.suppress(OSError, csv.Error), (path / folder.CLIENTS).open(encoding="utf-8", newline="") as file:
        if any(row.get("train/samples") == "0" for row in csv.DictReader(file)):
            yield Fault("clients with held-out samples only were drawn to train", False)


def _has_data_for_names(path: Path, label: str) -> bool:
    """Numbers can be names too, such as years, but those are in order."""
    try:
        names = json.loads((path / folder.ENCODING).read_bytes())["features"]
    except (OSError, ValueError, KeyError):
        return bool(NUMBER.fullmatch(label))
    values = [float(name.replace(",", ".")) for name in names if NUMBER.fullmatch(name)]
    is_in_order = values in (sorted(set(values)), sorted(set(values), reverse=True))
    return 2 * len(values) > len(names) and (not is_in_order or bool(NUMBER.fullmatch(label)))
