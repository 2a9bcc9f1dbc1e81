"""Running the real command in processes of its own."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

LAUNCH = [sys.executable, "-m", "launch"]
# The checkout itself, which in a second worktree is not the one that is installed.
PYTHONPATH = os.pathsep.join(str(folder) for folder in Path(__file__).parents[:2])


def torchrun(nprocs, *options):
    """torchrun on loopback, on a port that the system picks."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous,
        f"--nproc-per-node={nprocs}",
        *options,
        "-m",
        "launch",
    ]


def has_ended(process):
    """Whether the last of its threads has gone, and with it its locks."""
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
    except psutil.NoSuchProcess:
        return True


class Command(contextlib.AbstractContextManager):
    """A command in a session of its own. Every process that it starts is known by a mark in its environment."""

    def __init__(self, program, overrides, folder, variables=None, **popen):
        self._mark = uuid.uuid4().hex
        self._seen = set()
        self._out, self._err = (Path(folder) / f"{self._mark}.{stream}" for stream in ("out", "err"))
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "FEDSTACK_TEST_MARK": self._mark}
        environment |= variables or {}
        with self._out.open("w") as out, self._err.open("w") as err:
            options = {"stdout": out, "stderr": err, "cwd": folder, "env": environment, "start_new_session": True}
            self.process = subprocess.Popen([*program, "device=cpu", *overrides.split()], **options | popen)

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.wait_for(lambda: all(map(has_ended, self._seen)), seconds=10)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def family(self):
        """Those that have not ended. They are remembered, since a dying process loses its mark before its locks."""
        processes = psutil.process_iter(["environ"])
        self._seen |= {p for p in processes if (p.info["environ"] or {}).get("FEDSTACK_TEST_MARK") == self._mark}
        return [process for process in self._seen if not has_ended(process)]

    def workers(self):
        """The command's children, but for multiprocessing's own helper."""
        children = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                children += [child] * ("resource_tracker" not in " ".join(child.cmdline()))
        return children

    def wait_for(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"still waiting:\n{self.out[-2000:]}\n{self.err}"
            time.sleep(0.02)
        # The test may kill them next.
        self.family()

    def wait_for_round(self, number):
        self.wait_for(lambda: f"round {number}/" in self.out or self.process.poll() is not None)
        assert self.process.poll() is None, self.err

    def finish(self):
        """The exit status, once no process is left."""
        self.wait_for(lambda: self.process.poll() is not None)
        self.wait_for(lambda: not self.family(), seconds=10)
        return self.process.returncode
