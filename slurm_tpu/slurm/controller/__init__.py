"""Talking to slurmctld, and being called by it."""
