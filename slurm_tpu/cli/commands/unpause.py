"""End a pause, so that the jobs that have waited start.

examples:
  slurm-tpu unpause         every nodeset
  slurm-tpu unpause pod
"""

import argparse

from slurm_tpu.cli import arguments, output, pausing, wiring
from slurm_tpu.config.load import find_config, load_config


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_argument(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    chosen, ports = arguments.chosen(config, args.nodeset), wiring.real_ports(config)
    for nodeset in chosen:
        ports.pauses.end(nodeset.name)
    return pausing.carry_out("unpaused", chosen, config, ports, args.json)
