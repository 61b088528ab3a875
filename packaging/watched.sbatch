#!/bin/sh
# Runs a job with `gpu-trace watch` beside it on each node. UNTESTED: it has never run under Slurm. See docs/cluster.md.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 watched.sbatch python train.py

# It takes no CPU or GPU from the job, and ends with it.
srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --gres=none \
    gpu-trace watch --stall 5m --dir "gpu-trace-$SLURM_JOB_ID" &
watchers=$!

# Ubuntu lets a user read only their own children, unless a process allows more.
srun --overlap gpu-trace run --allow-dump -- "$@"
status=$?
kill $watchers
wait
exit $status
