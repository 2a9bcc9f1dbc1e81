"""Writing a report's files without losing any of the user's."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from simulator.errors import ConfigError
from simulator.runs.files import replace_file, writing

# The hashes of a report's files, by which a later report knows that the user hasn't changed them.
WRITTEN = ".fedstack-report.json"
PAPER = "paper"
"""The one folder that a report makes inside its own."""


def write(out: Path, given: Mapping[str, bytes | str]) -> None:
    """Replace an earlier report, and nothing else."""
    files = {
        name: own.encode(errors="backslashreplace") if isinstance(own, str) else own for name, own in given.items()
    }
    earlier: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads((out / WRITTEN).read_bytes()))
    try:
        present = {
            file.relative_to(out).as_posix(): file for pattern in ("*", f"{PAPER}/*") for file in out.glob(pattern)
        }
        ours = [file for name, file in present.items() if name in earlier and _hash(file.read_bytes()) == earlier[name]]
        if taken := next((out / name for name in files if name in present and out / name not in ours), None):
            raise ConfigError(
                f"{taken}: is not as an earlier report left it, and is never overwritten. Name another --out"
            )
        (out / PAPER).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out}: can't write {error.filename}: {error.strerror}") from None
    for file in ours:
        with writing(file):
            file.unlink()
    replace_file(out / WRITTEN, json.dumps({name: _hash(content) for name, content in files.items()}))
    for name, content in files.items():
        replace_file(out / name, content)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
