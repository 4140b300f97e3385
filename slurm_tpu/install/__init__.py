"""Sets slurm-tpu up on a controller, and takes it off again."""
