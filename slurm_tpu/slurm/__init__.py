"""Talking to Slurm, and writing its configuration."""
