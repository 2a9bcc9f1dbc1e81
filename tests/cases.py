"""Overrides that several test files run."""

import pytest

from simulator.config import catalog
from simulator.config.config import GROUPS

PRESETS = catalog.options("experiment")
# What a choice must be given before its config is complete.
NEEDS = {
    "data=npz": "data.path=file",
    "data=rendered_text": "data.normalize=false data.augment=none",
    "data=icdar": "data.normalize=false data.augment=none data.path=place",
    **{f"data={name}": "data.path=place" for name in ("leaf", "image_folder", "text", "huggingface", "instructions")},
    "model=huggingface": "model.pretrained=name",
    "data=csv": "data.path=file data.label=y",
    "partition=file": "partition.path=file",
    "privacy=gaussian": "privacy.epsilon=1",
    "privacy=ftrl": "privacy.epsilon=1",
    "stream=labels": "stream.rounds=[2]",
    **{f"forget={name}": "forget.clients=[1]" for name in ("retrain", "federaser", "ascent")},
    **{f"{group}=custom": f"{group}._target_=a.B" for group in GROUPS if group != "task"},
}

UNDER_DDP = ["centralized", "fedgkt"]
WITHOUT_LABELS = ["simclr", "simsiam", "fedgc"]
WITHOUT_GLOBAL_MODEL = ["local", "fedproto", "ifca", "fedsa_lora", "lg_fedavg"]
WITH_ADAPTERS = ["ffa_lora", "fedex_lora", "hetlora", "flora", "flexlora", "fedsa_lora"]
DIGITS = (
    "rounds=3 partition=dirichlet partition.clients=30 clients_per_round=12 system.stragglers=0.25 local.epochs=2 "
    "local.batch_size=16 local.momentum=0.5 data.val_fraction=0.1 schedule=cosine partition.unseen=0.1 eval.every=2"
)
NORMED_WITH_DROPOUT = "model=custom model._target_=nets.NormedWithDropout +model.inputs=64 +model.classes=10"


def with_random_layers(name):
    if name in ("feddct", "vertical"):
        return "model.dropout=0.3"
    if name in WITH_ADAPTERS:
        return "+model.dropout=0.3"
    return f"{NORMED_WITH_DROPOUT} algorithm.cut=a" if name in ("fedgkt", "splitfed") else NORMED_WITH_DROPOUT


def on_both_engines(names, usual, other, few, marks=()):
    """Cases of a name and an engine: all on the `usual` one, and a `few` on the `other`. The rest get the `marks`."""
    return [pytest.param(name, usual, marks=() if name in few else marks) for name in names] + [
        (name, other) for name in few
    ]
