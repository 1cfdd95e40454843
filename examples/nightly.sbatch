#!/usr/bin/env bash
#SBATCH --job-name=tune-nightly
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=05:00:00
#SBATCH --requeue

# --mem=0 asks for all of the node's memory, which --exclusive alone does not give.
# The time limit leaves an hour after the config's budget for verifying an export.
# A job that is preempted and requeued resumes. `tuner` is our `tune`, a name that Ray takes too.
set -euo pipefail
srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" tuner nightly nightly.toml --summary nightly.md
