#!/usr/bin/env bash
# Everything that needs a GPU, within a time limit. A part that fails or runs out of time doesn't stop the others.
set -uo pipefail

usage() {
    cat >&2 <<'END'
Usage: gpu.sh FOLDER [OPTIONS] [-- ARGUMENTS FOR gpu.py]
  --only PARTS       some of doctor,tests,profile,bench; they get all the time
  --workloads NAMES  such as mlp,cnn; by default all six, and cnn alone is profiled
  --wheels FOLDER    first install these wheels, without their dependencies, into a temporary folder
  --seconds N        the limit for everything together (570)
  --device cpu       try the scripts without a GPU
PYTHON names the interpreter (python3), and PFL_PYTHON one that has pfl (the same).
END
    exit 2
}

[[ $# -ge 1 && $1 != -* ]] || usage
out=$(realpath -m "$1") && shift
only=doctor,tests,profile,bench wheels='' limit=570 device=cuda workloads=()
while (($#)); do
    [[ $1 == -- ]] && shift && break
    (($# >= 2)) || usage
    case $1 in
    --only) only=$2 ;;
    --workloads) IFS=, read -ra workloads <<<"$2" ;;
    --wheels) wheels=$(realpath -m "$2") ;;
    --seconds) limit=$2 ;;
    --device) device=$2 ;;
    *) usage ;;
    esac
    shift 2
done
[[ $limit =~ ^[1-9][0-9]*$ && $device =~ ^(cuda|cpu)$ ]] || usage

# A part may use this share of the time that is left, so what one doesn't need goes to the later ones.
declare -A shares=([doctor]=2 [tests]=6 [profile]=1 [bench]=11)
[[ $only =~ ^((doctor|tests|profile|bench)(,|$))+$ ]] || usage
unspent=0
for name in "${!shares[@]}"; do
    if [[ ,$only, == *,$name,* ]]; then ((unspent += shares[$name])); else unset "shares[$name]"; fi
done

python=$(command -v "${PYTHON:-python3}") || usage
python=$(realpath -s "$python")
pfl_python=$(realpath -s "$(command -v "${PFL_PYTHON:-$python}")") || usage
mkdir -p "$out" && cd "$(dirname "$0")/.." || exit 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
status=0 grace=5
: >"$out/status.txt"

timed() {
    local name=$1 seconds=$2 started=$SECONDS code=124 verdict=ok
    echo "== $name, in at most $seconds s"
    if ((seconds > 0)); then
        timeout --kill-after=$grace "$seconds" "${@:3}" </dev/null 2>&1 | tee "$out/$name.log"
        code=${PIPESTATUS[0]}
    fi
    ((code)) && status=1 verdict="FAILED with status $code"
    ((code == 124)) && verdict="OUT OF TIME"
    echo "$name: $verdict after $((SECONDS - started)) s" >>"$out/status.txt"
}

part() {
    local share=${shares[$1]:-0}
    ((share)) || return 0
    timed "$1" $(((limit - grace - SECONDS) * share / unspent)) "${@:2}"
    ((unspent -= share))
}

if [[ $wheels ]]; then
    site=$(mktemp -d) || exit 2
    trap 'rm -rf "$site"' EXIT
    timed install $((limit / 6)) "$python" -m pip install --quiet --no-index --no-deps --target "$site" "$wheels"/*.whl
    PYTHONPATH+=:$site
fi

mapfile -t tests < <(find tests -name 'test_gpu*.py' | sort)
raced=()
((${#workloads[@]})) && raced=(--workloads "${workloads[@]}")
part doctor "$python" -m launch doctor "device=$device"
part tests "$python" -m pytest --verbose --tb=short "${tests[@]}"
part profile "$python" benchmarks/tracing.py --device "$device" --archive "$out/traces.tar.gz" \
    --workloads "${workloads[@]:-cnn}"
part bench "$python" benchmarks/gpu.py --device "$device" --pfl-python "$pfl_python" "${raced[@]}" "$@"
cat "$out/status.txt"
exit $status
