#!/usr/bin/env bash
# The Ascend image, on CANN 9.0.0: torch's CPU build, then torch-npu, then fedstack, then Apex if APEX=1.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# There is no driver while an image is built, so torch must not load torch-npu.
export TORCH_DEVICE_BACKEND_AUTOLOAD=0

fail() {
    echo "$1" >&2
    exit 1
}

if [[ ${APEX:-0} == 1 ]] && ! python3 -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))'; then
    fail "Ascend's Apex supports Python up to 3.10: build with PYTHON=3.10"
fi
if [[ $(uname -m) == x86_64 && -z ${TORCH_INDEX:-} ]]; then
    fail "torch-npu needs torch's CPU build: set TORCH_INDEX to the index that PyTorch's install page gives for the CPU"
fi

python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.9.0
python3 -c 'import sys, torch; sys.exit(torch.version.cuda is not None)' || fail "TORCH_INDEX gave a CUDA build of torch"
# The .post2 selects CANN 9.0.0. CANN's own Python tools need the other three; dp-accounting needs attrs below 24.
python3 -m pip install --no-cache-dir torch-npu==2.9.0.post2 attrs==23.2.0 decorator==5.2.1 psutil==7.1.0
bash "$here/install-fedstack.sh"
if [[ ${APEX:-0} == 1 ]]; then
    bash "$here/install-apex.sh"
fi
