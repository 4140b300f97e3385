"""Compute Engine: its client, and the backend that shows its VMs and groups as slices."""
