#!/usr/bin/env python3
"""slurmctld's SuspendProgram: the same as the installed slurm-tpu-suspend."""

from _launch import launch

raise SystemExit(launch("suspend"))
