#!/bin/sh
# Two slices of four hosts as one ordinary job, under block topology:  sbatch multislice-nodes.sbatch
#SBATCH --partition=pod
#SBATCH --nodes=8

srun python3 jax_sum.py
