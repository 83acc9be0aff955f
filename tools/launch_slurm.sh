#!/usr/bin/env bash
# Trains under Slurm, with a process for each GPU. Submit it from the checkout, after `make setup`,
# which on a login node installs CUDA 12's JAX if `sinfo` lists GPUs:
#
#   sbatch --nodes=2 tools/launch_slurm.sh --config=cub --workdir=runs/cub
#
# Two minutes before the time limit the run saves and stops. Submit it again to resume.
#SBATCH --job-name=pdisco
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" .venv/bin/pdisco train --distributed \
  --config.data.threads="$SLURM_CPUS_PER_TASK" "$@"
