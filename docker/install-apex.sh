#!/usr/bin/env bash
# Build Ascend's fork of Apex against the installed torch and torch-npu. APEX_REF is a branch, tag or commit.
set -euo pipefail

apt-get update
apt-get install --yes --no-install-recommends g++ git patch
rm -rf /var/lib/apt/lists/*
python3 -m pip install --no-cache-dir setuptools==65.7.0 wheel==0.45.1

source=$(mktemp -d)
git clone https://gitee.com/ascend/apex.git "$source"
git -C "$source" checkout "${APEX_REF:-master}"
bash "$source/scripts/build.sh" --python=3.10
find "$source" -path '*/dist/apex-*ascend*.whl' -exec python3 -m pip install --no-cache-dir --no-deps {} +
python3 -m pip show --quiet apex
rm -rf "$source"
