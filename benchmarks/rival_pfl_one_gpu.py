"""rival_pfl.py with all its processes on the first GPU.

pfl 0.6 joins its processes as it is imported. With CUDA it gives each the GPU of its LOCAL_RANK and always chooses
NCCL, which refuses two ranks on one GPU. So every process is told that it is the first, and they are joined by Gloo.
"""

import importlib
import os
from unittest import mock

import torch.distributed as dist


def main() -> None:
    os.environ["LOCAL_RANK"] = "0"
    join = dist.init_process_group
    with mock.patch.object(dist, "init_process_group", lambda backend: join("gloo")):
        importlib.import_module("pfl.internal.ops.pytorch_ops")
    importlib.import_module("rival_pfl").main()


if __name__ == "__main__":
    main()
