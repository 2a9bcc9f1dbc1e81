"""The processes of ranks and of a sweep's jobs, forked from a template that has imported the program and done no more.

So they start at once, and share the memory of the imports. A process that has done any work can't be forked itself,
since it has used threads and may have opened a device.
"""

import contextlib
import gc
import importlib
import json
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
from simulator.runtime.pinned import pinned, pinning

Send = Callable[[Any], None]
# macOS's own libraries, which numpy and torch load, don't survive a fork. There each worker imports for itself.
SHARES_IMPORTS = sys.platform == "linux"
_START = f"""import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from {__name__} import _serve_forks
_serve_forks(*arguments)"""


class _Template:
    """It lasts until this process ends."""

    def __init__(self) -> None:
        self.pipe: Connection | None = None

    def copy_this_process(self) -> None:
        """Spare the template its imports. Only for a process that has done nothing but import."""
        if not SHARES_IMPORTS:
            return
        (self.pipe, theirs), parent = multiprocessing.Pipe(), os.getpid()
        with theirs, signals.blocked():
            if not os.fork():
                try:
                    self.pipe.close()
                    _serve_forks([], theirs.fileno(), parent)
                finally:
                    os._exit(1)

    def fork(self, pipe: Connection) -> tuple[Connection, int]:
        """The way to the template, and the id of its new child, which takes its work from `pipe`."""
        if self.pipe is None or _is_dead(self.pipe):
            self.pipe = self._start()
        try:
            self.pipe.send(None)
            reduction.send_handle(self.pipe, pipe.fileno(), 0)
            return self.pipe, int(self.pipe.recv())
        except (EOFError, OSError):
            raise RunError("can't start another process. Lower nprocs or sweep.parallel") from None
        except BaseException:
            self.pipe = None  # Its answer would be taken for that of the next request.
            raise

    def _start(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        modules = [name for name in sys.modules if name.startswith("simulator.")]
        arguments = json.dumps([sys.path, modules, theirs.fileno(), os.getpid()], default=str)
        with theirs, signals.blocked():
            self._process = subprocess.Popen([sys.executable, "-c", _START, arguments], pass_fds=[theirs.fileno()])
        return ours


TEMPLATE = _Template()


def _is_dead(template: Connection) -> bool:
    return template.poll()  # It never speaks unasked, so this is the end of the pipe.


class Worker:
    """Calls each function that comes through `pipe`, with a `Send` for its news, and sends its result."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._template, self._id = TEMPLATE.fork(theirs)
        self._exit_code: int | None = None
        self.send((os.getcwd(), sys.path, dict(os.environ), pinned()))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A death shows when the pipe is read.
            self.pipe.send(message)

    def signal(self, number: int) -> None:
        # Its id stays its own until `stop`, or until the template dies and takes it along.
        if self._exit_code is None and not _is_dead(self._template):
            os.kill(self._id, number)

    def stop(self) -> int:
        """Give the exit code, once the work at hand is done."""
        if self._exit_code is None:
            self.pipe.close()
            self._exit_code = -signal.SIGKILL
            with contextlib.suppress(EOFError, OSError):
                self._template.send(self._id)
                self._exit_code = int(self._template.recv())
        return self._exit_code


def _serve_forks(modules: list[str], descriptor: int, parent: int) -> None:
    if SHARES_IMPORTS:
        signals.die_with(parent)
        for module in modules:
            importlib.import_module(module)
    gc.freeze()  # A collection would write to every object, and so copy its page.
    requests, template = Connection(descriptor), os.getpid()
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
        directory, sys.path[:], environment, sources = pipe.recv()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        # Ctrl-C comes both from the terminal and from the command, which alone decides on stopping at once.
        with signals.deferred(False), pinning(sources):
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
