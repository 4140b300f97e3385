"""What `slurm-tpu check` looks at. Each module yields findings, and never stops at the first."""
