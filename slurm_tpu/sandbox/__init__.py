"""A whole cluster on one machine, with real Slurm and an emulated Google Cloud."""
