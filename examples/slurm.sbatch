#!/usr/bin/env bash
# One run on several nodes, which goes on from its last checkpoint whenever Slurm starts the job again:
#   sbatch examples/slurm.sbatch +experiment=fedprox run_dir=/shared/runs/mine
# On Ascend, ask for your site's NPU resource in place of the GPUs, and source CANN's set_env.sh first.
#SBATCH --job-name=fedstack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
exec srun torchrun \
    --nnodes="$SLURM_NNODES" --nproc-per-node="${DEVICES_A_NODE:-8}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m launch resume=auto "$@"
