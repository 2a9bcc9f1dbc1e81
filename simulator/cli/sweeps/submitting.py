"""Jobs that one of Hydra's launchers runs: handing them over, and what it then calls."""

import base64
import json
import multiprocessing
import os
import signal
import uuid
import zlib
from dataclasses import replace
from pathlib import Path

from simulator.cli.commands import attempt
from simulator.cli.launchers import OnOneRank, Spawning
from simulator.cli.sweeps.checking import Needs, anew
from simulator.cli.sweeps.display import Display
from simulator.config import schema
from simulator.config.config import Config, to_dict
from simulator.config.plugins import Plugin
from simulator.errors import Interrupted, RunError, one_line
from simulator.job.resume import Stale
from simulator.notes import counted
from simulator.runs import folder
from simulator.runs.files import replace_file, writing
from simulator.runs.progress import say
from simulator.runtime import signals
from simulator.runtime.pinned import pinned, pinning
from simulator.runtime.spawn import LocalRanks

FOLDER = ".launcher"


def submit(plugin: Plugin, jobs: dict[str, Config], needs: dict[str, Needs], root: Path, display: Display) -> None:
    """Wait for all jobs. `needs` is known of those that will share this machine; the others have theirs alone."""
    tickets, code = [], _saved_code(root / FOLDER)
    for place, (name, config) in enumerate(jobs.items()):
        is_beside = name in needs and not needs[name].keeps_ranks
        ticket = json.dumps([to_dict(config), os.getcwd(), place if is_beside else None, code])
        tickets.append(base64.b32encode(zlib.compress(ticket.encode())).decode())
    say(f"handing {counted(len(jobs), 'job')} to hydra/launcher={plugin.name}; its files are in {root / FOLDER}")
    for (name, config), outcome in zip(jobs.items(), plugin.launch(run_ticket, tickets, root / FOLDER), strict=True):
        error = outcome if outcome is None or isinstance(outcome, RunError) else RunError(one_line(outcome))
        display.end(name, error)
        display.tell(name, config.folder, is_news=False)


def _saved_code(where: Path) -> str | None:
    """A file with the user's modules as they are now, since a job may start days later."""
    if not pinned():
        return None
    with writing(where):
        where.mkdir(parents=True, exist_ok=True)
    sources = {name: [str(file), source.decode("latin-1")] for name, (file, source) in pinned().items()}
    replace_file(path := where.absolute() / f"code-{uuid.uuid4().hex[:8]}.json", json.dumps(sources))
    return str(path)


def run_ticket(ticket: str) -> RunError | None:
    """Train, or go on from the last checkpoint: the folder was checked at submission, and the job may be requeued.

    A signal first stops the run with a checkpoint, and then goes to the launcher's own handler. That may requeue
    the job and exit. If it lets the signal pass, as submitit does with SIGTERM, the run goes on.
    """
    values, directory, place, code = json.loads(zlib.decompress(base64.b32decode(ticket)))
    os.chdir(directory)
    config = replace(schema.build(values), resume="auto")
    multiprocessing.set_start_method("spawn", force=True)  # Ranks would inherit joblib's own, and not know it.
    saved = json.loads(Path(code).read_bytes()) if code else {}
    sources = {name: (Path(file), source.encode("latin-1")) for name, (file, source) in saved.items()}
    while True:
        with signals.deferred(False), LocalRanks() as ranks, pinning(sources):
            error = attempt(Spawning(ranks) if place is None else OnOneRank(place), config)
            numbers = signals.all_received()
        if isinstance(error, Stale) and (path := config.folder):
            config = anew(config)
            say(f"{path} runs again: {error.reason}. Old results are kept in {folder.set_aside(path)}")
        elif not (isinstance(error, Interrupted) and numbers):
            return error
        for number in numbers:
            signal.raise_signal(number)
