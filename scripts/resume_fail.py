#!/usr/bin/env python3
"""slurmctld's ResumeFailProgram: the same as the installed slurm-tpu-resume-fail."""

from _launch import launch

raise SystemExit(launch("resume-fail"))
