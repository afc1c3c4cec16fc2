#!/usr/bin/env bash
# Trains with a task per GPU, and requeues itself for as long as the run only lacks time. See docs/cluster.md.
#
#   sbatch --nodes=2 --gpus-per-node=8 --ntasks-per-node=8 --time=4:00:00 launch/train.sbatch --config run.yaml
#
# ZEROTUNE_CONTAINER goes between `srun` and `zerotune`: Pyxis's options, or a prefix such as `apptainer exec IMAGE`.
#SBATCH --job-name=zerotune
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

job=${SLURM_JOB_ID:?Submit this script with sbatch.}
[[ -z ${SLURM_ARRAY_JOB_ID-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # A bare id may mean the whole array.
read -ra container <<<"${ZEROTUNE_CONTAINER-}"

# Inside a container, ranks cannot ask Slurm where to meet or when to stop.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --format=%e --jobs="$job")
export MASTER_ADDR SLURM_JOB_END_TIME

# NCCL needs each task to see its neighbours' GPUs. Some versions of srun do not inherit --cpus-per-task.
options=(--kill-on-bad-exit=1 --gpu-bind=none ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
if [[ -z ${SLURM_NTASKS-}${SLURM_NTASKS_PER_NODE-} && ${SLURM_GPUS_ON_NODE:-0} -gt 1 ]]; then
    options+=(--ntasks-per-node="$SLURM_GPUS_ON_NODE" --overcommit)
fi

# Signals are for the ranks. The shell outlasts them, or Slurm would end the job while they save.
trap : USR1
trap 'exit 143' TERM

# A failure ends the script here, so the status that an earlier job left is never read.
srun "${options[@]}" ${container[@]+"${container[@]}"} zerotune train "$@"

status=$(srun --nodes=1 --ntasks=1 --ntasks-per-node=1 ${container[@]+"${container[@]}"} zerotune status "$@")
# A container may print a banner first.
if grep -q '^stopped, wants more time:' <<<"$status"; then
    echo "Requeueing job $job."
    scontrol requeue "$job"
fi
