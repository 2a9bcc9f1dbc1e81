#!/usr/bin/env bash
# The CPU image, from the wheel that is given.
# TORCH_INDEX names an index with torch's CPU builds; pip's usual one has a much larger CUDA build.
set -euo pipefail

python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
bash "$(dirname "$0")/install-fedstack.sh" "$1"
# A wheel is built even where its kernels fail to compile.
python3 -m pip show --files fedstack | grep 'kernels/_lanes.*\.so'
