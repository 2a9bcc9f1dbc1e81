"""What must happen before torch is imported."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator


def defer_plugins() -> None:
    """Keep `import torch` from loading torch-npu, which fails without CANN. The NPU platform loads it when needed."""
    if "torch" not in sys.modules and importlib.util.find_spec("torch_npu"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For a process's first imports. They leave little garbage, and looking for it takes a tenth of their time."""
    defer_plugins()
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
