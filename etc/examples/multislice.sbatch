#!/bin/sh
# Two slices as one job, one component a slice:  sbatch multislice.sbatch
#SBATCH --partition=pod
#SBATCH hetjob
#SBATCH --partition=pod

srun --het-group=0,1 python3 jax_sum.py
