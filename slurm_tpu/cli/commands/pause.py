"""Make new jobs wait, and create nothing, until `slurm-tpu unpause`.

Jobs that are running go on, and each dynamic slice is released once it is idle. Static slices stay
up. A pause outlasts restarts of slurmctld and a lost cache.

examples:
  slurm-tpu pause                                   every nodeset
  slurm-tpu pause pod --reason "new image at 14:00"
"""

import argparse

from slurm_tpu.cli import arguments, output, wiring
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.errors import UsageError
from slurm_tpu.state.cache import PassTask
from slurm_tpu.state.files import Pauses
from slurm_tpu.words import printable

_LONGEST_REASON = 200


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_argument(parser)
    parser.add_argument("--reason", default="", metavar="TEXT", help="for the jobs' owners to read")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.reason) > _LONGEST_REASON:
        raise UsageError(f"--reason is over the limit of {_LONGEST_REASON} characters")
    config = load_config(find_config(args.config))
    chosen, pauses = arguments.chosen(config, args.nodeset), Pauses(shared_folder(config.state_dir))
    for nodeset in chosen:
        pauses.begin(nodeset.name, _notice(nodeset, args.reason))
    status = tell_driver("paused", chosen, config, args.json)
    if static := [each.name for each in chosen if each.node_count_static and not args.json]:
        print(f"the static slices of {', '.join(static)} stay up, and billed")
    return status


def tell_driver(done: str, nodesets: list[Nodeset], config: Config, as_json: bool) -> int:
    """Asks for a pass, prints the result and returns the exit status.

    The pass drains or resumes the nodes, and updates the comments of the pending jobs.
    """
    errors = wiring.ask_for_pass(config, "pause", PassTask())
    names = [nodeset.name for nodeset in nodesets]
    if as_json:
        output.print_json({done: names, "errors": errors})
    else:
        print(done, ", ".join(names))
    for text in errors:
        output.warn(text)
    return int(bool(errors))


def _notice(nodeset: Nodeset, reason: str) -> str:
    why = f" ({printable(reason, _LONGEST_REASON)})" if reason.strip() else ""
    return f"an admin has paused {nodeset.name}{why}; its jobs wait until `slurm-tpu unpause`"
