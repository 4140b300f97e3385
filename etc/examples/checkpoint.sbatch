#!/bin/sh
# Runs a program that saves its work on SIGUSR1, and comes back after a preemption:
#
#   sbatch checkpoint.sbatch python3 checkpoint.py ~/checkpoints
#
# The nodeset needs `preemption_signal: USR1`.
#SBATCH --partition=pod
#SBATCH --requeue
#SBATCH --open-mode=append

preempted=false
trap 'preempted=true' USR1

srun "$@"
status=$?

# A script that just ended here would be a finished job, and Slurm would not run it again.
if $preempted && [ $status -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
