"""Print the cloud script for this config, or a file that ships with slurm-tpu.

examples:
  slurm-tpu print cloud-script >cloud.sh        the gcloud commands that `install` shows
  slurm-tpu print dockerfile >Dockerfile        the workers' image
  slurm-tpu print alerts >alerts.yaml           for Prometheus's rule_files
  slurm-tpu print dashboard >dashboard.json     to import into Grafana
"""

import argparse

from slurm_tpu import share
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.install.cloud_script import cloud_script, read_facts
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_site_conf

_CLOUD_SCRIPT = "cloud-script"
_FILES = {
    "dockerfile": share.DOCKERFILE,
    "unit": share.UNIT,
    "key-unit": share.KEY_UNIT,
    "alerts": share.ALERTS,
    "dashboard": share.DASHBOARD,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", choices=[_CLOUD_SCRIPT, *_FILES])


def run(args: argparse.Namespace) -> int:
    if args.file == _CLOUD_SCRIPT:
        config = load_config(find_config(args.config))
        text = cloud_script(config, read_facts(config, read_site_conf(find_slurm_conf())))
    else:
        text = _FILES[args.file].read_text()
    print(text, end="")
    return 0
