"""Run folders with given scores, written without training."""

import copy
import functools
import json

import yaml
from conftest import config_of

from simulator.config.config import to_dict

DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@functools.cache
def _config(choices):
    return to_dict(config_of(f"partition=iid {choices}"))


def save(root, choices, by_seed, settings=None, status="finished", first_seed=0, **facts):
    """A run for each seed. Each is given as a test accuracy, a list of them by round, or such lists by metric."""
    for seed, given in enumerate(by_seed, first_seed):
        config = copy.deepcopy(_config(choices)) | {"seed": seed}
        for key, value in (settings or {}).items():
            *sections, name = key.split(".")
            functools.reduce(dict.get, sections, config)[name] = value
        curves = given if isinstance(given, dict) else {"test/accuracy": given}
        points = zip(*(each if isinstance(each, list) else [each] for each in curves.values()), strict=True)
        rows = [{"round": number, **dict(zip(curves, own, strict=True))} for number, own in enumerate(points, 1)]
        (path := root / f"{len(list(root.glob('*'))):03}").mkdir(parents=True)
        summary = {"format": 1, "status": status, "versions": {"fedstack": "0"}, **rows[-1], **facts}
        (path / "summary.json").write_text(json.dumps(summary))
        (path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        (path / "config.yaml").write_text(yaml.dump(config, Dumper=DUMPER))


def scores(val, test):
    return {"val/accuracy": val, "test/accuracy": test}
