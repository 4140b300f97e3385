"""What `slurm-tpu render` writes, one module for each file or kind of line."""
