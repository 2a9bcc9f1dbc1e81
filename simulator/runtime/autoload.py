"""What must happen before torch is imported."""

import importlib.util
import os
import sys


def defer_plugins() -> None:
    """Keep `import torch` from loading torch-npu, which fails without CANN. The NPU platform loads it when needed."""
    if "torch" not in sys.modules and importlib.util.find_spec("torch_npu"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
