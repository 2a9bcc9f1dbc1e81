#!/usr/bin/env bash
# The runs behind docs/reproductions.md. Started again, it goes on where it stopped.
# Usage: reproduce.sh [fedprox | fedpac] [OVERRIDES...]; results go to $OUT.
set -uo pipefail
out=${OUT:-runs/reproductions}
studies=(fedprox fedpac)
[[ ${1:-} =~ ^(fedprox|fedpac)$ ]] && studies=("$1") && shift
overrides=("$@")
status=0

fedstack() {
    "${PYTHON:-python3}" -m launch "$@"
    local code=$?
    # After a failed job the rest still run, and the report shows it.
    ((code <= 1)) || exit $code
    ((status |= code))
}

sweep() {
    fedstack -m resume=auto "run_dir=$out/$1" "${@:2}" "${overrides[@]}"
}

fedprox() {
    for set in ${SETS:-iid 0 0.5 1}; do
        local study=(+experiment=fedprox_synthetic "system.stragglers=0,0.5,0.9" "seed=0,1,2")
        if [[ $set == iid ]]; then study+=(data.iid=true); else study+=("data.alpha=$set" "data.beta=$set"); fi
        sweep "fedprox/$set/fedavg" "${study[@]}" algorithm=fedavg
        sweep "fedprox/$set/fedprox" "${study[@]}" "algorithm.mu=0,1"
        fedstack report "$out/fedprox/$set" --metric test/accuracy,test/loss --out "$out/reports/fedprox-$set"
    done
}

fedpac() {
    sweep fedpac +experiment=fedpac_fashion_mnist "algorithm=fedpac,fedper,local,fedavg" eval.every=5
    fedstack report "$out/fedpac" --out "$out/reports/fedpac"
}

for study in "${studies[@]}"; do
    if [[ $study == fedprox ]]; then fedprox; else fedpac; fi
done
exit $status
