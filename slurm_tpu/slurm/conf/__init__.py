"""Slurm's configuration files: reading the site's, rendering ours, and checking both."""
