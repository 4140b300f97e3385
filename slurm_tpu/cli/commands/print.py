"""Print a file that ships with slurm-tpu.

examples:
  slurm-tpu print dockerfile >Dockerfile        the workers' image
  slurm-tpu print alerts >alerts.yaml           for Prometheus's rule_files
  slurm-tpu print dashboard >dashboard.json     to import into Grafana
"""

import argparse

from slurm_tpu import share

_FILES = {
    "dockerfile": share.DOCKERFILE,
    "unit": share.UNIT,
    "alerts": share.ALERTS,
    "dashboard": share.DASHBOARD,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", choices=_FILES)


def run(args: argparse.Namespace) -> int:
    print(_FILES[args.file].read_text(), end="")
    return 0
