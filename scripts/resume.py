#!/usr/bin/env python3
"""slurmctld's ResumeProgram: the same as the installed slurm-tpu-resume."""

from _launch import launch

raise SystemExit(launch("resume"))
