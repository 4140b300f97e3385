#!/bin/sh
# Eight trials with one chip each, on a nodeset with share_hosts:  sbatch sweep.sbatch
#SBATCH --gres=tpu:1
#SBATCH --array=0-7

srun python3 jax_trial.py "$SLURM_ARRAY_TASK_ID"
