#!/bin/sh
# One whole slice, one task a host:  sbatch pod.sbatch
#SBATCH --partition=pod

srun python3 jax_sum.py
