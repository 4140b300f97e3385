#!/bin/sh
# Runs a program that saves its work on SIGUSR1:
#
#   sbatch checkpoint.sbatch python3 checkpoint.py ~/checkpoints
#
# The signal comes at Google's notice of a preemption. The job is then requeued, however it ends, and
# the next run adds to the same output file.
#SBATCH --partition=pod
#SBATCH --requeue
#SBATCH --signal=USR1@300

srun "$@"
