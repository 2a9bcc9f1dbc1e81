"""The optional kernels. All else is in setup.cfg."""

import hashlib
import platform
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("simulator/kernels").glob("*.[ch]"))
sources_hash = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:7]
kernels = [
    Extension(
        f"simulator.kernels._lanes{lanes}",
        [str(file) for file in files if file.suffix == ".c"],
        depends=[str(file) for file in files],
        define_macros=[("LANES", str(lanes)), ("SOURCES_HASH", f"0x{sources_hash}")],
        extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"],
        libraries=["m"],
        py_limited_api=True,  # It is a plain C library, which one wheel can carry for every Python.
        optional=True,
    )
    for lanes in ((8, 16) if platform.machine() == "x86_64" else (4,))
]
# The widths share their object files' names, so each must be compiled anew.
setup(ext_modules=kernels, options={"build_ext": {"force": True}, "bdist_wheel": {"py_limited_api": "cp310"}})
