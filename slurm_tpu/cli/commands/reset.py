"""Let a nodeset try again: close its breaker, forget its cool-downs and return its benched nodes.

examples:
  slurm-tpu reset pod     after fixing the image that `pod` boots
  slurm-tpu reset         every nodeset
"""

import argparse

from slurm_tpu.cli import arguments, output, wiring
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.state.cache import PassTask


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_argument(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    chosen = arguments.chosen(config, args.nodeset)
    names = tuple(nodeset.name for nodeset in chosen)
    slices = frozenset(n for n, each in all_slices(config).items() if each.nodeset.name in names)
    errors = wiring.ask_for_pass(config, "reset", PassTask(slices, reset=names))
    if args.json:
        output.print_json({"reset": names, "errors": errors})
    else:
        print(f"reset {', '.join(names)}")
    for error in errors:
        output.warn(error)
    return int(bool(errors))
