"""The optional kernels. All else is in setup.cfg."""

import hashlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("simulator/kernels").glob("*.[ch]"))
sources_hash = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:7]
kernels = Extension(
    "simulator.kernels._compiled",
    [str(file) for file in files if file.suffix == ".c"],
    depends=[str(file) for file in files],
    define_macros=[("SOURCES_HASH", f"0x{sources_hash}")],
    extra_compile_args=["-O3", "-ffp-contract=fast"],
    libraries=["m"],
    # It is a plain C library, which one wheel can carry for every Python.
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
