"""Jobs that one of Hydra's launchers runs: handing them over, and what it then calls."""

import base64
import json
import multiprocessing
import os
import signal
import zlib
from dataclasses import replace
from pathlib import Path

from simulator.cli.commands import attempt
from simulator.cli.launchers import OnOneRank, Spawning
from simulator.cli.sweeps.checking import Needs
from simulator.cli.sweeps.display import Display
from simulator.config import schema
from simulator.config.config import Config, to_dict
from simulator.config.plugins import Plugin
from simulator.errors import Interrupted, RunError, one_line
from simulator.notes import counted
from simulator.runs.progress import say
from simulator.runtime import signals
from simulator.runtime.spawn import LocalRanks

FOLDER = ".launcher"


def submit(plugin: Plugin, jobs: dict[str, Config], needs: dict[str, Needs], root: Path, display: Display) -> None:
    """Wait for all jobs. `needs` is known of those that will share this machine; the others have theirs alone."""
    tickets = []
    for place, (name, config) in enumerate(jobs.items()):
        is_beside = name in needs and not needs[name].keeps_ranks
        ticket = json.dumps([to_dict(config), os.getcwd(), place if is_beside else None])
        tickets.append(base64.b32encode(zlib.compress(ticket.encode())).decode())
    say(f"handing {counted(len(jobs), 'job')} to hydra/launcher={plugin.name}; its files are in {root / FOLDER}")
    for (name, config), outcome in zip(jobs.items(), plugin.launch(run_ticket, tickets, root / FOLDER), strict=True):
        error = outcome if outcome is None or isinstance(outcome, RunError) else RunError(one_line(outcome))
        display.end(name, error)
        display.tell(name, config.folder, is_news=False)


def run_ticket(ticket: str) -> RunError | None:
    """Train, or go on from the last checkpoint: the folder was checked at submission, and the job may be requeued.

    A signal first stops the run with a checkpoint, and then goes to the launcher's own handler. That may requeue
    the job and exit. If it lets the signal pass, as submitit does with SIGTERM, the run goes on.
    """
    values, directory, place = json.loads(zlib.decompress(base64.b32decode(ticket)))
    os.chdir(directory)
    config = replace(schema.build(values), resume="auto")
    multiprocessing.set_start_method("spawn", force=True)  # Ranks would inherit joblib's own, and not know it.
    while True:
        with signals.deferred(False), LocalRanks() as ranks:
            error = attempt(Spawning(ranks) if place is None else OnOneRank(place), config)
            numbers = signals.all_received()
        if not (isinstance(error, Interrupted) and numbers):
            return error
        for number in numbers:
            signal.raise_signal(number)
