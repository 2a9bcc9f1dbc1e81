"""A small run spends most of its time waiting for the disk, which matters only after a power cut, and drawing its page.

So the tests' own ranks do neither. The real command, in commands.py, does both.
"""

import os

from simulator.reports import page
from simulator.runtime.spawn import LocalRanks


def skip_syncs(*_):
    os.fsync = lambda descriptor: None


def skip_syncs_and_charts(*_):
    skip_syncs()
    page.drawn = lambda *_: b"<svg/>"


class UnsyncedRanks(LocalRanks):
    def _start(self, size, module):
        super()._start(size, "simulator.job.loop")
        self.submit(size, skip_syncs_and_charts, None)()
