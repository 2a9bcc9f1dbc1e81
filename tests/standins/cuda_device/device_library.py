"""Compiles device.cpp, once for each version of it and of torch. This must not import torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(__file__).parents[3] / ".standin_cache"


def built():
    """The library's path."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        raise RuntimeError("the stand-in for CUDA needs torch's CPU build")
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O1", "-w", "-shared", "-fPIC"]
    command += [f"-I{torch}/include", str(SOURCE), f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    digest = hashlib.sha256(SOURCE.read_bytes() + shlex.join(command).encode()).hexdigest()[:16]
    library = CACHE / f"cuda-{importlib.metadata.version('torch')}-{digest}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                subprocess.run([*command, "-o", partial := library.with_suffix(".partial")], check=True)
                partial.rename(library)
    return str(library)
