"""The Slurm configuration that `slurm-tpu render` writes."""
