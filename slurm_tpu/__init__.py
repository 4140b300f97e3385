"""The Slurm power-save plugin for Google Cloud TPUs."""
