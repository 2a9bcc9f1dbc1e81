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
#SBATCH --signal=USR1@120
set -euo pipefail

# torchrun kills its workers 30 s after a signal. So it ignores Slurm's warning, which goes straight to the workers,
# and they have all 120 s to write their checkpoint.
on_a_node() {
    trap '' USR1
    torchrun "$@" &
    agent=$!
    trap 'pkill -USR1 -P "$agent"' USR1
    trap 'kill "$agent"' TERM INT
    while kill -0 "$agent" 2>/dev/null; do
        wait "$agent" # A signal ends the wait too.
    done
    wait "$agent"
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# In some versions of Slurm, srun doesn't inherit the job's --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c "$(declare -f on_a_node); on_a_node \"\$@\"" on_a_node \
    --nnodes="$SLURM_NNODES" --nproc-per-node="${DEVICES_A_NODE:-8}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m launch resume=auto "$@"
