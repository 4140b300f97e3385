"""Runs one of slurm-tpu's programs, in whichever Python has it installed.

slurmctld sets no PATH, so these scripts start in the system's Python.
"""

import os
import sys
from pathlib import Path

ENVIRONMENTS = (Path(__file__).resolve().parents[1] / ".venv", Path("/opt/slurm-tpu"))


def launch(name: str) -> int:
    try:
        from slurm_tpu.cli import programs
    except ImportError:
        for environment in ENVIRONMENTS:
            program = environment / "bin" / f"slurm-tpu-{name}"
            if os.access(program, os.X_OK):
                os.execv(program, [str(program), *sys.argv[1:]])
        places = " or ".join(map(str, ENVIRONMENTS))
        sys.exit(f"slurm-tpu is installed neither in {sys.executable} nor in {places}")
    return getattr(programs, name.replace("-", "_"))()
