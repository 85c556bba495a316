#!/usr/bin/env bash
# Serves Llama 3.1 70B on two nodes of four GPUs, and drains two minutes before the time limit.
#
#   sbatch serve-two-nodes.sbatch [FLAG OF gorgon serve...]
#
#SBATCH --job-name=gorgon-serve
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@120
set -euo pipefail

# Slurm runs a copy of this file, but knows where it came from.
source "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\)/[^/ ]*\.sbatch.*|\1|p' | head -n 1)/launch.sh"

serve "$@"
