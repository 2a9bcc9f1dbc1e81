"""Warnings that a comparison is not a fair one."""

import itertools
from collections.abc import Callable, Sequence

from simulator.reports.grouping import PARTIAL, RunGroup, Warn, differing, short_labels
from simulator.reports.layout import Axes
from simulator.reports.names import METHOD
from simulator.reports.versions import DATA


def check_comparable(groups: Sequence[RunGroup], axes: Axes, warn: Warn) -> None:
    labelled = list(zip(short_labels(groups, differing(groups)), groups, strict=True))
    if len({run.settings["eval.every"] for group in groups for run in group.finished} - {0}) > 1:
        warn("the runs differ in eval.every, and one that is scored less often seems to reach a target later")
    # What was swept is meant to differ. Methods that each had a split of their own were not swept over it.
    pairs = {(group.name(METHOD), axes.contest(group)) for group in groups}
    is_swept = len(pairs) > len(dict(pairs))
    contests: dict[tuple[str, ...], list[tuple[str, RunGroup]]] = {}
    for label, group in labelled:
        contests.setdefault(axes.contest(group) if is_swept else (group.cell(DATA),), []).append((label, group))
    for rivals in contests.values():
        # A rule that was typed is meant. Release 0.1 chose one by the method.
        if rules := _difference(rivals, _chosen_rule):
            warn(f"the runs used different straggler rules: {rules}")
    for what, describe in {"splits of the data": _splits, "straggler rules": _straggler_rule}.items():
        if found := next(filter(None, (_difference(rivals, describe) for rivals in contests.values())), None):
            warn(f"the runs used different {what}: {found}")


def _difference(rivals: Sequence[tuple[str, RunGroup]], describe: Callable[[RunGroup], str]) -> str:
    described = [(label, text) for label, group in rivals if (text := describe(group))]
    for (one, first), (other, second) in itertools.pairwise(described):
        if first != second:
            return f"{first} for {one}, but {second} for {other}"
    return ""


def _splits(group: RunGroup) -> str:
    return "+".join(sorted({str(run.summary["split_hash"])[:6] for run in group.runs if "split_hash" in run.summary}))


def _chosen_rule(group: RunGroup) -> str:
    was_open = any(PARTIAL in run.summary.get("start", {}).get("automatic", ()) for run in group.runs)
    return f"{PARTIAL}={group.cell(PARTIAL)}" if was_open and PARTIAL in group.settings else ""


def _straggler_rule(group: RunGroup) -> str:
    if group.cell("algorithm") == "centralized":
        return ""
    keys = [key for key in ("system.stragglers", "system.deadline") if group.settings.get(key)]
    keys += [key for key in ("system.client_dropout", "system.over_selection") if group.settings.get(key)]
    return " ".join(f"{key}={group.cell(key)}" for key in keys) or "none"
