"""What tells runs with the same settings apart: their code, objects, data, first weights and release."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from simulator.reports.names import shown
from simulator.reports.reading import Run

CODE, STATE, DATA, WEIGHTS, RELEASE = "code", "state", "data_hash", "first_weights", "release"
KEYS = (CODE, STATE, DATA, WEIGHTS, RELEASE)
# These make their samples from `data.seed`.
GENERATED = ("synthetic", "pfedme_synthetic", "shapes", "rendered_text", "custom")


def described_alike(runs: Sequence[Run]) -> list[Run]:
    """An object that served several runs may have gained attributes on the way. It keeps its first description."""
    firsts: dict[tuple[str, str], str] = {}
    result = []
    for run in runs:
        objects = run.summary.get("objects", {})
        kept = {n: firsts.setdefault((n, own["hash"]), objects[n]) for n, own in run.states.items() if n in objects}
        renamed = {objects[name]: text for name, text in kept.items()}
        settings = {key: renamed.get(v, v) if isinstance(v, str) else v for key, v in run.settings.items()}
        result.append(
            replace(run, settings=settings, summary=run.summary | {"objects": objects | kept}) if kept else run
        )
    return result


def versions_of(runs: Sequence[Run], warn: Callable[[str], None]) -> list[dict[str, str]]:
    """For each run, more settings under the KEYS, wherever the runs differ in them."""
    found: list[dict[str, list[str]]] = [{} for _ in runs]
    for key, differing in {CODE: _code(runs, warn), STATE: _states(runs), DATA: _data(runs, warn)}.items():
        for place, text in differing:
            found[place].setdefault(key, []).append(text)
    if any(run.wrong for run in runs):
        for own, run in zip(found, runs, strict=True):
            own[RELEASE] = ["earlier" if run.wrong else "current"]
            if run.wrong and run.wrong.is_certain:
                warn(f"an earlier release trained {run.path} wrongly, since {run.wrong.what}. Start it anew")
    return [{key: ",".join(texts) for key, texts in own.items()} for own in found]


def first_weights_of(runs: Sequence[Run]) -> list[str] | None:
    """For runs that are alike otherwise: a name for each one's start, if two with the same seeds had different ones.

    Modules that were drawn anew for each seed stay together, apart from a start that several seeds share.
    """
    starts = {(run.seeds, run.summary["first_weights"]) for run in runs if "first_weights" in run.summary}
    if len(starts) == len(dict(starts)):
        return None
    uses = Counter(weights for _, weights in starts)
    drawn = Counter(seeds for seeds, weights in starts if uses[weights] == 1)
    pooled = {weights for seeds, weights in starts if uses[weights] == 1 and drawn[seeds] == 1}
    return ["own" if (own := run.summary.get("first_weights")) in {None, *pooled} else str(own) for run in runs]


def _code(runs: Sequence[Run], warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """A file counts under its key and its path."""
    entries = [{(name, shown(run.settings.get(name))): version for name, version in run.code.items()} for run in runs]
    for (name, _), versions in _several(entries).items():
        one, other, *_ = (runs[place].path for place in {version: p for p, version in versions.items()}.values())
        what = "content" if name in runs[min(versions)].settings else "code"
        warn(f"the {what} of {name} differs between {one} and {other}, so each version has rows of its own")
        yield from versions.items()


def _states(runs: Sequence[Run]) -> Iterator[tuple[int, str]]:
    """Only of objects that neither their description nor their code tells apart. Numbers name them if they can."""
    entries: list[dict[Hashable, str]] = []
    for run in runs:
        described, code = run.summary.get("objects", {}), shown(sorted(run.code.items()))
        entries.append({(name, described.get(name), code): own["hash"] for name, own in run.states.items()})
    for (name, *_), hashes in _several(entries).items():
        numbers = {version: runs[place].states[name]["numbers"] for place, version in hashes.items()}
        keys = sorted({key for own in numbers.values() for key in own})
        keys = [key for key in keys if len({own.get(key) for own in numbers.values()}) > 1][:3]
        names = {version: ",".join(f"{key}={own.get(key)}" for key in keys) for version, own in numbers.items()}
        are_apart = len(set(names.values())) == len(names)
        yield from ((place, names[version] if are_apart else version) for place, version in hashes.items())


def _data(runs: Sequence[Run], warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    entries: list[dict[Hashable, str]] = []
    for run in runs:
        settings = [item for item in run.settings.items() if item[0].partition(".")[0] == "data" or item[0] == "task"]
        source = shown(sorted(item for item in settings if item[0] != "data.seed"))
        entries.append({source: str(run.summary["source_hash"])[:6]} if "source_hash" in run.summary else {})
    changed: set[str] = set()
    for hashes in _several(entries).values():
        by_seed = {(runs[place].settings["data.seed"], version) for place, version in hashes.items()}
        if runs[min(hashes)].settings["data"] not in GENERATED or len(by_seed) > len(dict(by_seed)):
            one, other, *_ = (runs[place].path for place in {version: p for p, version in hashes.items()}.values())
            warn(f"{one} and {other} read different data under one name, so each version has rows of its own")
            changed.update(hashes.values())
    # A copy under another name is the same version.
    yield from ((place, version) for place, own in enumerate(entries) for version in own.values() if version in changed)


def _several(entries: Sequence[dict[Any, str]]) -> dict[Any, dict[int, str]]:
    """For each thing that has several versions, the version in each place that has one."""
    versions: dict[Any, dict[int, str]] = {}
    for place, own in enumerate(entries):
        for thing, version in own.items():
            versions.setdefault(thing, {})[place] = version
    return {thing: own for thing, own in versions.items() if len(set(own.values())) > 1}
