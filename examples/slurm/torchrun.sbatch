#!/bin/bash
# Submit from this folder:  sbatch torchrun.sbatch /path/on/shared/disk [--steps N]
#SBATCH --job-name=waypost-ddp-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Pre-emption sends SIGTERM. This asks for SIGUSR1 as well, two minutes before the time limit.
#SBATCH --signal=USR1@120

# The job ends when this shell does, so it must outlive the signals and wait for the save.
trap : TERM USR1

# torchrun passes a signal on, and by default kills its workers 30 s later.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110
# After a signal torchrun exits with 1, as after a crash, so a file tells the two apart.
export REQUEUE_FILE="$1.requeue-$SLURM_JOB_ID"
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

# The ranks agree on the last save through a store that lives in torchrun. Unless
# --signals-to-handle names SIGUSR1, that signal kills torchrun, and nothing can be saved.
# The quotes leave the variables to each node's own shell.
srun bash -c 'exec torchrun --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" --nproc-per-node=2 \
  --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" train_ddp.py "$@"' - "$@"
status=$?

if [ -e "$REQUEUE_FILE" ]; then  # Saved, but not finished.
  rm "$REQUEUE_FILE"
  scontrol requeue Incomplete "$SLURM_JOB_ID"  # Not after scancel, which also sends SIGTERM.
  exit 75
fi
exit "$status"
