"""The ways a run can end early, each with its exit status, and helpers that word them."""

import contextlib
import difflib
import errno
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType

ENDINGS = (Exception, KeyboardInterrupt, SystemExit)
"""What can end a job early. A user's module that calls sys.exit() has failed, whatever status it gives."""

# What moves a terminal's cursor, breaks a line or turns the direction of text; and half a surrogate pair.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# torch's allocator for the host, C++ and the devices' libraries raise a plain RuntimeError.
_NO_MEMORY = re.compile("DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED|size calculation overflowed")

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
SHORTEST_SECRET = 6  # A shorter value turns up in any text by chance.


class RunError(Exception):
    """A failure whose message says all that the user needs; it is shown without a traceback."""

    status = "failed"
    exit_code = 1
    agreed = False
    """Whether every rank raised it at the same point, so that they can go on together."""

    facts: Mapping[str, object] = MappingProxyType({})
    """What the run's summary is to say of how far it came."""

    def by_all(self) -> "RunError":
        self.agreed = True
        return self


class ConfigError(RunError):
    """Bad config or input."""

    exit_code = 2


class Diverged(RunError):
    """A weight or a loss is no longer finite."""

    status = "diverged"
    exit_code = 3
    agreed = True


class NoClientsOnline(RunError):
    """No client will ever be online again."""

    agreed = True


class Interrupted(RunError):
    """A signal asked the run to stop."""

    status = "interrupted"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.exit_code = 128 + number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


def show(error: RunError) -> None:
    text = printable(str(error)) if isinstance(error, ConfigError | Diverged) else str(error)
    warn(text if isinstance(error, Interrupted) else f"error: {text}")


def printable(text: str, keep: str = "") -> str:
    """With each control character written out as in Python, apart from those to `keep`."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def without_secrets(text: str, config: str = "") -> str:
    """With `${oc.env:NAME}` for the value of each variable that the config reads, or whose name tells of a secret."""
    read = re.findall(r"oc\.env:\s*(\w+)", config)
    for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        if len(value) >= SHORTEST_SECRET and (name in read or _SECRET_NAME.search(name)):
            text = text.replace(value, f"${{oc.env:{name}}}")
    return text


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        print("fedstack:", printable(text, "\n"), file=sys.stderr, flush=True)


def require(condition: object, key: str, value: object, expectation: str) -> None:
    """Refuse the setting `key=value` unless `condition` holds."""
    if not condition:
        raise ConfigError(f"{key}={value}: must be {expectation}")


@contextlib.contextmanager
def refusing(fault: str, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """A library's error of these kinds, by default of any, becomes a refusal that gives it in brackets."""
    caught = kinds or Exception
    try:
        yield
    except ConfigError:
        raise
    except caught as error:
        raise ConfigError(f"{fault} ({one_line(error)})" + (advice and f". {advice}")) from None


@contextlib.contextmanager
def system_errors(fault: str, advice: str = "", kind: type[RunError] = RunError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{fault}: {error.strerror or error}" + (advice and f". {advice}")) from None


@contextlib.contextmanager
def naming(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """A refusal in the block begins with its source. Errors of the other `kinds` become refusals."""
    try:
        yield
    except ConfigError as error:
        error.args = (f"{source}: {error}",)
        raise
    except kinds as error:
        raise ConfigError(f"{source}: {one_line(error)}") from error


@contextlib.contextmanager
def needs_extra(extra: str, setting: str) -> Iterator[None]:
    """For a block that imports an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{setting}: needs the extra, as in pip install 'fedstack[{extra}]' ({error})") from None


def nearest(word: str, choices: Iterable[str], otherwise: Iterable[str] | None = None) -> str:
    """A sentence that names the choice closest to `word`. If none is close, it lists `otherwise`, by default all."""
    options = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), options, n=1):
        return f"Did you mean {close[0]}?"
    listed = options if otherwise is None else sorted(otherwise)
    return f"Choose from: {', '.join(listed)}." if listed else ""


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the host or a device refused memory, in this error or in one that it was raised from."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
        or is_out_of_memory(error.__cause__)
    )


@contextlib.contextmanager
def needs_memory(what: str, advice: str, kind: type[RunError] = RunError) -> Iterator[None]:
    """If the block runs out of memory, say for `what`, and what to lower. The innermost such block speaks."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise kind(f"ran out of memory for {what}. {advice}") from None


def as_run_error(error: BaseException, rank: int) -> RunError:
    """What to tell the user about any exception that ended a rank's job."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(signal.SIGINT)
    if is_out_of_memory(error):
        return RunError(f"rank {rank} ran out of memory. Lower pack_size, local.batch_size, nprocs or the model's size")
    return RunError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
