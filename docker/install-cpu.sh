#!/usr/bin/env bash
# The CPU image. TORCH_INDEX names an index with torch's CPU builds; pip's usual one has a much larger CUDA build.
set -euo pipefail

python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
bash "$(dirname "$0")/install-fedstack.sh"
