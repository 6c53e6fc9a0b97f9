#!/bin/bash
# sbatch examples/train.sbatch duet_sdb_r2r train.batch_size=64 --out runs/mine
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Five minutes before the limit: have every rank checkpoint and leave, then queue the same command again.
# A stopped run exits with status 75. One that finished just in time exits with 0, and is not queued again.
requeue() {
  scancel --signal=USR1 "$SLURM_JOB_ID"
  wait "$step" || scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap requeue USR1

srun --kill-on-bad-exit habitat-sdb train "$@" &
step=$!
wait "$step"
