"""Processes that each work alone, forked from a template process that has imported the program and done no more.

So they start at once, and share the memory of the imports. This process can't be forked itself, since it has used
threads and may have opened a device. Nothing here imports torch: the template does while this process does.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from simulator.errors import RunError
from simulator.runtime import signals

Send = Callable[[Any], None]
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import _serve_forks; _serve_forks(*sys.argv[1:4])"


class Template:
    """It lasts until this process ends."""

    def __init__(self, module: str) -> None:
        self._module = module
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Without waiting for the imports."""
        if self.process is None or self.process.poll() is not None:
            self._pipe, theirs = multiprocessing.Pipe()
            arguments = [self._module, str(theirs.fileno()), str(os.getpid()), *sys.path]
            with theirs, signals.blocked():
                self.process = subprocess.Popen([sys.executable, "-c", _START, *arguments], pass_fds=[theirs.fileno()])

    def fork(self, pipe: Connection) -> int:
        """The id of a new process, which takes its work from `pipe`."""
        self.start()
        try:
            self._pipe.send(None)
            reduction.send_handle(self._pipe, pipe.fileno(), 0)
            return int(self._pipe.recv())
        except (EOFError, OSError):
            raise RunError("can't start a process for a job. Lower sweep.parallel") from None

    def exit_code(self, process: int) -> int:
        """Wait for a process to end. Its id stays its own until then."""
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(process)
            return int(self._pipe.recv())
        return -signal.SIGKILL  # It has died with the template.


class Worker:
    """Calls each function that comes through `pipe`, with a `Send` for its news, and sends its result."""

    def __init__(self, template: Template) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._template, self._id = template, template.fork(theirs)
        self._parent = template.process
        self.send((os.getcwd(), sys.path, dict(os.environ)))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A death shows when the pipe is read.
            self.pipe.send(message)

    def signal(self, number: int) -> None:
        if self._has_parent:
            os.kill(self._id, number)

    def stop(self) -> int:
        """Give the exit code, once the work at hand is done."""
        self.pipe.close()
        return self._template.exit_code(self._id) if self._has_parent else -signal.SIGKILL

    @property
    def _has_parent(self) -> bool:
        return self._parent is not None and self._parent.poll() is None


def _serve_forks(module: str, descriptor: str, parent: str) -> None:
    signals.die_with(int(parent))
    importlib.import_module(module)
    gc.freeze()  # A collection would write to every object, and so copy its page.
    requests, template = Connection(int(descriptor)), os.getpid()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if (process := requests.recv()) is not None:
                requests.send(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))
                continue
            with Connection(reduction.recv_handle(requests)) as pipe:
                if not (process := os.fork()):
                    requests.close()
                    _serve(pipe, template)
            requests.send(process)
    os._exit(0)


def _serve(pipe: Connection, parent: int) -> None:
    status = 0
    try:
        signals.die_with(parent)
        directory, sys.path[:], environment = pipe.recv()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        # Ctrl-C comes both from the terminal and from the command, which alone decides on stopping at once.
        with signals.deferred(False):
            while True:
                result = pipe.recv()(pipe.send)
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                pipe.send(result)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)
