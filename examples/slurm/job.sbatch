#!/bin/bash
# Submit from this folder:  sbatch job.sbatch /path/on/shared/disk [--steps N]
#SBATCH --job-name=waypost-example
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Pre-emption sends SIGTERM. This asks for SIGUSR1 as well, two minutes before the time limit.
#SBATCH --signal=USR1@120

# The job ends when this shell does, so it must outlive the signals and wait for the save.
trap : TERM USR1

srun python train.py "$@"
status=$?

if [ "$status" -eq 75 ]; then  # Saved, but not finished.
  scontrol requeue Incomplete "$SLURM_JOB_ID"  # Not after scancel, which also sends SIGTERM.
fi
exit "$status"
