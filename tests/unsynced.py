"""A small run spends half of its time waiting for the disk, which matters only after a power cut.

So the tests' own runs don't wait. The real command, in commands.py, still does.
"""

import os

from simulator.runtime.spawn import LocalRanks


def skip_syncs(*_):
    os.fsync = lambda descriptor: None


class UnsyncedRanks(LocalRanks):
    def _start(self, size, module):
        super()._start(size, "simulator.job.loop")
        self.submit(size, skip_syncs, None)()
