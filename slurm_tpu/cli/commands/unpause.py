"""End a pause, so that the jobs that have waited start.

examples:
  slurm-tpu unpause         every nodeset
  slurm-tpu unpause pod
"""

import argparse

from slurm_tpu.cli import arguments, output
from slurm_tpu.cli.commands.pause import tell_driver
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.state.files import Pauses


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_argument(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    chosen, pauses = arguments.chosen(config, args.nodeset), Pauses(shared_folder(config.state_dir))
    for nodeset in chosen:
        pauses.end(nodeset.name)
    return tell_driver("unpaused", chosen, config, args.json)
