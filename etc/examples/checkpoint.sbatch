#!/bin/sh
# Runs a program that saves its work on SIGUSR1:
#
#   sbatch checkpoint.sbatch python3 checkpoint.py ~/checkpoints
#
# The nodeset needs `preemption_signal: USR1`. After a preemption the job is requeued, however it
# ends, and the next run adds to the same output file.
#SBATCH --partition=pod
#SBATCH --requeue

srun "$@"
