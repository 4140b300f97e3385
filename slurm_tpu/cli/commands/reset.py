"""Let a nodeset try again: close its breaker, forget its cool-downs and return its benched nodes.

examples:
  slurm-tpu reset pod     after fixing the image that `pod` boots
  slurm-tpu reset         every nodeset
"""

import argparse

from slurm_tpu.cli import arguments, output, wiring
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.core.fleet.fleet import reset_nodesets
from slurm_tpu.driver.reconcile import run_pass


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_argument(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    chosen = arguments.chosen(config, args.nodeset)
    ports = wiring.real_ports(config)
    ports.cache.update(ports.runtime.now(), lambda cache_state: reset_nodesets(cache_state, chosen))
    names = [nodeset.name for nodeset in chosen]
    engine = wiring.real_engine(config, ports)
    slices = frozenset(s.name for s in engine.slices.values() if s.nodeset.name in names)
    errors = run_pass(engine, slices=slices).errors
    if args.json:
        output.print_json({"reset": names, "errors": errors})
    else:
        print(f"reset {', '.join(names)}")
    for error in errors:
        output.warn(error)
    return int(bool(errors))
