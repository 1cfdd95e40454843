#!/usr/bin/env bash
#SBATCH --job-name=tune-nightly
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:10:00
#SBATCH --requeue

# The config's budget is under the time limit. A job that is preempted and requeued resumes.
set -euo pipefail
srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" tune nightly nightly.toml --summary nightly.md
