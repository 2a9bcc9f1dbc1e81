"""What earlier releases stored, in today's terms. It is changed as it is read, and never on the disk.

A run keeps the revision that it began with: 1 and 2 are the two releases called 0.1.0, and 3 is version 0.3.
`faults.py` knows which of their runs were trained wrongly.
"""

from collections.abc import Collection
from typing import Any

REVISION = 3
Values = dict[str, Any]


def manifest(saved: Values) -> Values:
    """`is_old` says that the run's data and its model's inputs must stay as they were, without today's mends."""
    revision, data = saved.setdefault("revision", 1), saved["config"]["data"]
    if revision == 1 and data["name"] == "csv":
        data["header"] = True  # Any row that named the label was taken for one.
    if revision == 1 and data.get("text") and data.get("tokenizer"):
        saved["data"]["hash of the features"] = None  # Unknown, since texts that were cut lost their closing token.
    return saved | {"is_old": revision < REVISION}


def has_seeded_noise(config: Values) -> bool:
    """Whether it is that of a run under privacy from before `data.public`, when all data counted as public."""
    is_private = config.get("privacy", {}).get("name", "none") != "none"
    return is_private and "seed" in config and "public" not in config.get("data", {})


def had_model(summary: Values, config: Values) -> bool:
    """The first release didn't say whether a run has saved a global model."""
    return bool(summary.get("has_model", config.get("algorithm", {}).get("name") != "local"))


def without_aliases(state: Any, names: Collection[str]) -> Any:
    """Before 0.3, a tensor that shares another's memory was a weight of its own, with moments under KIND/NAME."""
    if isinstance(state, dict):
        return {key: without_aliases(own, names) for key, own in state.items() if str(key).split("/")[-1] not in names}
    return type(state)(without_aliases(own, names) for own in state) if isinstance(state, list | tuple) else state
