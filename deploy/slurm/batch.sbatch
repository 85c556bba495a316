#!/usr/bin/env bash
# Runs a batch file, and requeues itself at each time limit until all of it is done.
#
#   sbatch batch.sbatch INPUT OUTPUT --model MODEL [FLAG OF gorgon batch...]
#
# With --array=0-3, each job takes a quarter of the lines, and writes OUTPUT.0 to OUTPUT.3.
#
#SBATCH --job-name=gorgon-batch
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, but knows where it came from.
source "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\)/[^/ ]*\.sbatch.*|\1|p' | head -n 1)/launch.sh"

(($# >= 2)) || { echo "usage: sbatch batch.sbatch INPUT OUTPUT --model MODEL [FLAG...]" >&2; exit 2; }
files=(--input "$1" --output "$2")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  # The highest index gives the count; to rerun some shards alone, set GORGON_SHARDS.
  if [[ -z ${GORGON_SHARDS:-} ]] && ((SLURM_ARRAY_TASK_COUNT != SLURM_ARRAY_TASK_MAX + 1)); then
    echo "--array must run from 0 without gaps, or no job does some lines; to run only some, set GORGON_SHARDS" >&2
    exit 2
  fi
  files=(--input "$1" --output "$2.$SLURM_ARRAY_TASK_ID"
    --shard "$SLURM_ARRAY_TASK_ID/${GORGON_SHARDS:-$((SLURM_ARRAY_TASK_MAX + 1))}")
fi
launch batch "${files[@]}" --device cuda "${@:3}"

# The id of an array's last job also stands for the whole array.
this_job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || this_job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# A warning that comes while the ranks are still starting kills them, which is no failure either.
if ((status == 75)) || { $warned && ((status > 2)); }; then
  if [[ $(scontrol show job "$this_job") != *JobState=RUNNING* ]]; then
    echo "the job was cancelled or ran out of time; submit it again to resume" >&2
  elif ((${SLURM_RESTART_COUNT:-0} >= ${GORGON_MAX_REQUEUES:-50})); then
    echo "not requeueing: GORGON_MAX_REQUEUES is reached; submit the job again to resume" >&2
  else
    scontrol requeue "$this_job"
  fi
fi
exit "$status"
