"""The nodesets that a command names."""

import argparse

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.errors import UsageError


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodeset", nargs="?", metavar="NODESET", help="default: all")


def chosen(config: Config, name: str | None) -> list[Nodeset]:
    found = [nodeset for nodeset in config.nodesets if name in (None, nodeset.name)]
    if not found:
        known = ", ".join(nodeset.name for nodeset in config.nodesets)
        raise UsageError(f"there is no nodeset {name!r}; the config has: {known}")
    return found
