"""Convert a Cluster Toolkit blueprint, a .tfvars file or a generated config.yaml.

Node names and the source's own defaults are kept. The config goes to standard output. What was
not carried over, and what will behave differently, goes to standard error. A value
that cannot be worked out is an error, and --var supplies it.

examples:
  slurm-tpu import hpc-slurm6-tpu.yaml --project my-project > slurm-tpu.yaml
  slurm-tpu import cluster.tfvars --out /etc/slurm/slurm-tpu.yaml
  slurm-tpu import /slurm/scripts/config.yaml --json
  slurm-tpu import tpu7x.yaml --image us-docker.pkg.dev/my-project/slurm/worker:1
"""

import argparse
import sys
from pathlib import Path

from slurm_tpu.cli import output
from slurm_tpu.cli.new_config import add_output_options, write_config
from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.importers.read import apply_flags, read_cluster
from slurm_tpu.config.importers.translate import Translation, translate
from slurm_tpu.errors import UsageError
from slurm_tpu.words import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the file to convert")
    parser.add_argument("--project", metavar="ID", help="the project, in place of the file's")
    parser.add_argument(
        "--cluster-name", metavar="NAME", help="the cluster, in place of the file's"
    )
    parser.add_argument(
        "--controller", metavar="HOST[:PORT]", help="default: as the file or slurm.conf says"
    )
    parser.add_argument("--image", help="the Docker image for nodesets that have a machine_type")
    parser.add_argument(
        "--var",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a variable or, as MODULE.NAME, a module's setting or output",
    )
    add_output_options(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    cluster = read_cluster(args.file, _variables(args))
    apply_flags(cluster, args.file, args.cluster_name, args.controller, args.image)
    result = translate(cluster, str(args.out or "the new config"))
    if args.out or not args.json:
        write_config(result.config, args)
    if args.json:
        notes = {"not_carried": result.not_carried, "changed": result.changed}
        output.print_json({"config": result.config, **notes, "problems": result.problems})
    else:
        _print_notes(result)
    return ConfigError.exit_status if result.problems else 0


def _variables(args: argparse.Namespace) -> dict[str, str]:
    variables = {}
    for assignment in args.var:
        name, _, value = assignment.partition("=")
        if not (name and value):
            raise UsageError(f"--var takes NAME=VALUE, not {assignment!r}")
        variables[name] = value
    return variables | ({"project_id": args.project} if args.project else {})


def _print_notes(result: Translation) -> None:
    sections = {
        "Not carried over": result.not_carried,
        "Will behave differently": result.changed,
        "Fix these before using it": [str(problem) for problem in result.problems],
    }
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}:", *map(printable, lines), sep="\n  - ", file=sys.stderr)
