"""With this folder on PYTHONPATH, Python starts with a stand-in for one CUDA device, and so do its child processes.

PYTHONPATH=tests/standins/cuda_device python -m pytest tests/runtime/test_gpu.py
"""

import ctypes
import os
import sys
import traceback
from pathlib import Path

try:
    import device_library

    library = ctypes.CDLL(device_library.built(), ctypes.RTLD_GLOBAL)  # Before torch is imported.
    sys.path.append(str(Path(__file__).parents[2]))

    import pretend_cuda

    pretend_cuda.install(library)
except Exception:
    # Python would go on without the device, and the tests that need one would be skipped.
    traceback.print_exc()
    os._exit(1)
