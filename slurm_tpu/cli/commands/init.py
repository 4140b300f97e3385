"""Write a short, commented, valid config for one nodeset.

examples:
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --out /etc/slurm/slurm-tpu.yaml
  slurm-tpu init --schema > slurm-tpu.schema.json     the JSON Schema, for an editor
"""

import argparse
import json
import re
import socket

from slurm_tpu.cli.new_config import add_output_options, write_config, write_text
from slurm_tpu.config import accelerators
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.config.schema import schema_text
from slurm_tpu.errors import UsageError

TEMPLATE = """\
# After each change, run `slurm-tpu check`, then `slurm-tpu render`.

# Nodes are named CLUSTER-NODESET-INDEX.
cluster_name: {cluster_name}
project_id: {project}

# The opt-in: nothing is created, and nothing billed, until this is true.
tpu: {enable}

slurm:
  # Where workers reach slurmctld, as HOST or HOST:PORT.
  controller: {controller}

auth:
  # Where workers find the key. Jobs can read a {kind}_key_secret, but not a {kind}_key_file.
  {auth}

nodesets:
  # Each nodeset is a partition of the same name.
  - nodeset_name: {nodeset}
    zone: {zone}
    node_type: {type}
    # Hosts, not slices: a slice of this type has {hosts}.
    node_count_dynamic_max: {node_count}
    # Any image with slurmd and munged, of a Slurm version that the controller accepts.
    docker_image: {image}
    # Hosts have no public address. Once the subnetwork has Private Google Access (or NAT), say so:
    # egress: private_google_access # or nat
    # Tried in order: reservation, spot, preemptible, on_demand or flex_start.
    capacity: [{capacity}]
"""
# The last has a default, so it counts only when no other is given.
_AUTH_KEYS = ("slurm_key_secret", "slurm_key_file", "munge_key_file", "munge_key_secret")
_FLAG_OF_KEY = {
    "project_id": "--project",
    "nodeset_name": "--nodeset",
    "node_type": "--type",
    "node_count_dynamic_max": "--slices",
    "docker_image": "--image",
    "kind": "--capacity",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--project", metavar="ID", help="the Google Cloud project (required)")
    add("--zone", help="such as us-east5-b (required)")
    add("--type", help="such as v6e-16 (required)")
    add("--image", help="the workers' Docker image (required)")
    add("--slices", type=int, default=1, metavar="N", help="the most at once (default: 1)")
    add("--capacity", default="on_demand", metavar="KIND,...", help="default: on_demand")
    add("--max-run-duration", metavar="TIME", help="how long a flex_start slice lives, such as 12h")
    add("--cluster-name", default="tpu", metavar="NAME", help="begins node names (default: tpu)")
    add("--nodeset", metavar="NAME", help="also the partition's name (default: the type)")
    add("--controller", metavar="HOST[:PORT]", help="default: this machine")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--munge-key-secret", default="munge", metavar="NAME", help="default: munge")
    key.add_argument("--munge-key-file", metavar="PATH", help="a root-only file on the workers")
    key.add_argument("--slurm-key-secret", metavar="NAME", help="for AuthType=auth/slurm")
    key.add_argument("--slurm-key-file", metavar="PATH", help="for the same, a root-only file")
    add("--enable", action="store_true", help="set tpu: true, which lets jobs create TPUs")
    add("--schema", action="store_true", help="print the config's JSON Schema instead")
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.schema:
        write_text(schema_text(), args)
        return 0
    missing = [f"--{name}" for name in ("project", "zone", "type", "image") if not vars(args)[name]]
    if missing:
        raise UsageError(f"init needs {', '.join(missing)}; see slurm-tpu init --help")
    if args.slices < 1:
        raise UsageError("--slices: must be at least 1")
    if empty := next((key for key in _AUTH_KEYS if vars(args)[key] == ""), None):
        raise UsageError(f"--{empty.replace('_', '-')}: is empty")
    text = _config_text(args)
    try:
        parse_config(text)
    except ConfigError as error:
        raise UsageError(_in_terms_of_flags(error)) from None
    write_config(text, args)
    return 0


def _config_text(args: argparse.Namespace) -> str:
    type_name = accelerators.type_name(args.type)
    accelerator = accelerators.find(type_name)
    if accelerator is None:
        unknown = accelerators.unknown_type(type_name)
        raise UsageError(f"--type: {unknown.cause}; {unknown.fix}")
    auth_key = next(key for key in _AUTH_KEYS if vars(args)[key] is not None)
    texts = {name: vars(args)[name] for name in ("cluster_name", "project", "zone", "image")}
    texts["controller"] = args.controller or socket.gethostname()
    texts["nodeset"] = args.nodeset or type_name
    return TEMPLATE.format(
        **{name: _scalar(text) for name, text in texts.items()},
        enable=json.dumps(args.enable),
        kind=auth_key.partition("_")[0],
        auth=f"{auth_key}: {_scalar(vars(args)[auth_key])}",
        type=type_name,
        hosts=accelerator.hosts,
        node_count=args.slices * accelerator.hosts,
        capacity=_ladder(args.capacity, args.max_run_duration),
    )


def _ladder(kinds: str, max_run_duration: str | None) -> str:
    rungs = [_scalar(kind.strip()) for kind in kinds.split(",")]
    if max_run_duration is None:
        return ", ".join(rungs)
    flex = [rung for rung in rungs if rung.lower().startswith("flex")]
    if not flex:
        raise UsageError("--max-run-duration: applies only to --capacity flex_start")
    limit = f"max_run_duration: {_scalar(max_run_duration)}"
    return ", ".join(f"{{kind: {rung}, {limit}}}" if rung in flex else rung for rung in rungs)


def _scalar(text: str) -> str:
    """The text as a YAML scalar: quoted, unless YAML is sure to read it as it stands."""
    plain = re.fullmatch(r"[\w/]([\w./:@-]*\w)?", text, re.ASCII) and text.lower() != "null"
    return text if plain else json.dumps(text)


def _in_terms_of_flags(error: ConfigError) -> str:
    lines = []
    for problem in error.problems:
        key = problem.key.rpartition(".")[2]
        flag = _FLAG_OF_KEY.get(key, "--" + key.replace("_", "-"))
        lines.append("; ".join(filter(None, (f"{flag}: {problem.cause}", problem.fix))))
    return "\n".join(lines)
