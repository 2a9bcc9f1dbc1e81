"""`fedstack forget`: a new run without some clients of an old one, and how it compares with retraining."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simulator.cli import commands
from simulator.cli.launchers import Launcher
from simulator.config.config import GROUPS, Config
from simulator.config.keys import BY_NODE
from simulator.errors import ConfigError, nearest
from simulator.federation.stats import CLOCK
from simulator.job.job import Job
from simulator.job.resume import PreviousRun, continued_identity
from simulator.models.weight_files import read_weights
from simulator.notes import Notes
from simulator.runs import folder
from simulator.runs.files import replace_file

RETRAINED = "retrained"
ASCENT_ROUNDS = 10


def forget(launcher: Launcher, words: list[str], configure: Callable[[list[str]], dict[str, Config]]) -> None:
    """`words` are the run's folder, `clients=`, `method=` and any overrides."""
    run, typed = Path(words[0]).expanduser(), dict(word.partition("=")[::2] for word in words[1:])
    methods, method = [name for name in GROUPS["forget"] if name != "none"], typed.pop("method", "retrain")
    if method not in methods:
        raise ConfigError(f"method={method}: unknown method. {nearest(method, methods)}").by_all()
    if not (clients := typed.pop("clients", None)):
        raise ConfigError("forget: needs the clients' ids, as in 'clients=[3]'").by_all()
    summary = launcher.once(lambda: _summary_of_finished(run))
    checkpoint = launcher.once(lambda: commands.latest_checkpoint(run))

    def check(job: Job) -> None:
        continued_identity(job.config, PreviousRun(run, None, checkpoint, []), Notes())
        if job.population.source_hash != summary.get("source_hash", job.population.source_hash):
            raise ConfigError(
                f"{run}: the data has changed since it was trained. Keep the leavers' rows in it"
            ).by_all()
        if job.config.data.normalize and job.config.forget.name == method:
            job.notes.info("the scaling stays the run's, to which the leavers' samples have contributed")

    def train(name: str, settings: dict[str, Any]) -> Path:
        given = {"forget": name, "forget.clients": clients if clients[0] == "[" else f"[{clients}]"} | settings
        (config,) = launcher.configure(
            ["repeat", str(run), *map("{0[0]}={0[1]}".format, given.items())], configure
        ).values()
        return commands.train(launcher, config, check)

    start = {"init_weights": (run / folder.MODEL).resolve(), "rounds": ASCENT_ROUNDS} if method == "ascent" else {}
    paths = {"original": run, method: train(method, start | typed)}
    if method != "retrain":
        kept = {key: value for key, value in typed.items() if key in {*BY_NODE, "device", "resume", "accept_changes"}}
        kept |= {"resume": "auto"} if kept.get("resume") == "true" else {}
        paths["retrain"] = train("retrain", kept | {"run_dir": paths[method] / RETRAINED})
    launcher.say(*launcher.once(lambda: _compare(paths, method)))


def _summary_of_finished(run: Path) -> dict[str, Any]:
    if not (saved := folder.holds_run(run) and folder.saved_config(run)):
        raise ConfigError(f"{run}: not a run folder")
    if saved.get("forget", {}).get("name", "none") != "none":
        raise ConfigError(f"{run}: has forgotten clients already. Name them all, with the run that it came from")
    if not folder.has_finished(run):
        raise ConfigError(f"{run}: has not finished. Resume it first")
    return folder.summary_of(run)


def _compare(paths: dict[str, Path], method: str) -> list[str]:
    """Add the comparison to the new run's summary, and give it as a table."""
    rows: dict[str, dict[str, float]] = {}
    for name, path in paths.items():
        summary = folder.summary_of(path)
        scores = [key for key in summary if key.startswith("test/")] or ["personal/accuracy", "train/loss"]
        rows[name] = {key: summary[key] for key in (*scores, CLOCK, "elapsed") if summary.get(key) is not None}
        rows[name]["bytes"] = summary.get("bytes/up", 0) + summary.get("bytes/down", 0)
        if (files := [each / folder.MODEL for each in (path, paths["retrain"])])[0].exists():
            own, retrained = (read_weights(str(file), str(file)) for file in files)
            squares = ((w.double() - retrained[key]).square().sum() for key, w in own.items() if w.is_floating_point())
            rows[name]["distance"] = float(sum(squares)) ** 0.5
    summary = folder.summary_of(paths[method]) | {"forgetting": rows}
    replace_file(paths[method] / folder.SUMMARY, json.dumps(summary, indent=2) + "\n")
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    table = [
        ["", *rows],
        *([key, *(f"{row[key]:.4g}" if key in row else "-" for row in rows.values())] for key in keys),
    ]
    return [f"{first:22}" + "".join(f"{cell:>12}" for cell in cells) for first, *cells in table]
