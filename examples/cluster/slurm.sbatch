#!/bin/bash
# sbatch slurm.sbatch PIECES RUN [--epochs N], from this folder. Every node must reach both folders.
# Submitting it again, or a requeue, resumes from the last checkpoint in RUN.

#SBATCH --job-name=edgefuse
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=0
#SBATCH --time=04:00:00
# The workers save on SIGTERM, which this sends two minutes before the limit.
#SBATCH --signal=TERM@120
# The job outlives a failed node, unless that one runs this script.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# The tasks of one srun form one job. The last two options keep the others running when one dies.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 python train.py "$@"
