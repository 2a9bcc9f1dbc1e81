#!/usr/bin/env bash
# Run a command in the Ascend image, with the NPUs and the host's driver, and the working directory as /work.
#   docker/run-ascend.sh fedstack doctor
#   NPUS=0,1 docker/run-ascend.sh fedstack +experiment=fedprox
# NPUS defaults to all, and IMAGE to fedstack:ascend. NODES=1 adds what a run on several nodes needs.
set -euo pipefail

if [[ -n ${NPUS:-} ]]; then
    IFS=, read -ra ids <<<"$NPUS"
    devices=("${ids[@]/#//dev/davinci}")
else
    shopt -s nullglob
    devices=(/dev/davinci[0-9]*)
    if [[ ${#devices[@]} == 0 ]]; then
        echo "there is no /dev/davinci0: is the Ascend driver installed?" >&2
        exit 1
    fi
fi

options=(--rm --init --shm-size=1g --volume "$PWD:/work")
for device in "${devices[@]}" /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc; do
    options+=(--device "$device")
done
driver=(/usr/local/dcmi /usr/local/bin/npu-smi /usr/local/Ascend/driver/lib64 /usr/local/Ascend/driver/version.info)
driver+=(/etc/ascend_install.info)
if [[ ${NODES:-0} == 1 ]]; then
    options+=(--network host)
    driver+=(/etc/hccn.conf)
fi
# Unlike --volume, --mount refuses a path that the host lacks instead of making a folder there.
for path in "${driver[@]}"; do
    options+=(--mount "type=bind,source=$path,target=$path,readonly")
done
if [[ -t 0 && -t 1 ]]; then
    options+=(--interactive --tty)
fi
exec docker run "${options[@]}" "${IMAGE:-fedstack:ascend}" "$@"
