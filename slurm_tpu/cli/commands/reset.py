"""Let a nodeset try again: close its breaker, forget its cool-downs and return its benched nodes.

examples:
  slurm-tpu reset pod     after mending the image that `pod` boots
  slurm-tpu reset         every nodeset
"""

import argparse

from msgspec import structs

from slurm_tpu.cli import output
from slurm_tpu.cli.wiring import real_engine, real_ports
from slurm_tpu.config.load import load_config
from slurm_tpu.config.locate import find_config
from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet import ladder
from slurm_tpu.core.memory import Memory
from slurm_tpu.engine.sweep import sweep
from slurm_tpu.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodeset", nargs="?", metavar="NODESET", help="default: all")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    chosen = [nodeset for nodeset in config.nodesets if args.nodeset in (None, nodeset.name)]
    if not chosen:
        known = ", ".join(nodeset.name for nodeset in config.nodesets)
        raise UsageError(f"there is no nodeset {args.nodeset!r}; the config has: {known}")
    ports = real_ports(config)
    ports.cache.update(ports.runtime.now(), lambda memory: forgive(memory, chosen))
    names = [nodeset.name for nodeset in chosen]
    engine = real_engine(config, ports)
    slices = frozenset(s.name for s in engine.slices.values() if s.nodeset.name in names)
    errors = sweep(engine, slices=slices).errors
    if args.json:
        output.print_json({"reset": names, "errors": errors})
    else:
        print(f"reset {', '.join(names)}")
    for error in errors:
        output.warn(error)
    return int(bool(errors))


def forgive(memory: Memory, nodesets: list[Nodeset]) -> Memory:
    names = {nodeset.name for nodeset in nodesets}
    places = {place.key for nodeset in nodesets for place in ladder(nodeset)}
    return structs.replace(
        memory,
        breakers={name: kept for name, kept in memory.breakers.items() if name not in names},
        benches={name: kept for name, kept in memory.benches.items() if name not in names},
        cooldowns={key: kept for key, kept in memory.cooldowns.items() if key not in places},
    )
