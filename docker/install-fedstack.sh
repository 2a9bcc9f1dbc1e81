#!/usr/bin/env bash
# Install fedstack and its pinned dependencies beside a torch that is already there. The CUDA image needs no more.
# It takes a wheel, and otherwise installs the checkout.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

python3 -m pip install --no-cache-dir --requirement "$here/requirements.txt"
python3 -m pip install --no-cache-dir --no-deps "${1:-$here/..}"
# From another folder, so that this tries the installed package.
(cd / && python3 -m launch --cfg job >/dev/null)
