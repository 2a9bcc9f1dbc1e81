"""Runs one command line after another on the same ranks, for tests whose stand-in devices need a process apart."""

import contextlib
import json
import sys

from unsynced import UnsyncedRanks, skip_syncs_and_charts

from simulator.cli.commands import train
from simulator.cli.launchers import Spawning
from simulator.cli.main import configure
from simulator.errors import RunError

if __name__ == "__main__":
    skip_syncs_and_charts()
    with UnsyncedRanks() as ranks:
        for line in sys.stdin:
            error = None
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    train(Spawning(ranks), *configure(line.split()).values())
            except RunError as caught:
                error = str(caught)
            print(f"reply {json.dumps(error)}", flush=True)
