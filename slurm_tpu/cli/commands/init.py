"""Write a short, commented, valid config for one nodeset.

examples:
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --out /etc/slurm/slurm-tpu.yaml
  slurm-tpu init --project my-project --zone us-central1-c --type tpu7x-32 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --capacity reservation --reservation big
  slurm-tpu init --schema > slurm-tpu.schema.json     the JSON Schema, for an editor
"""

import argparse
import json
import re
import socket

from slurm_tpu.cli.new_config import add_output_options, write_config, write_text
from slurm_tpu.config import accelerators
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Api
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
    node_type: {type}{api}
    # Hosts, not slices: a slice of this type has {hosts}.
    node_count_dynamic_max: {node_count}
    # Any image with slurmd and munged, of a Slurm version that the controller accepts.
    docker_image: {image}
{advice}
    capacity: [{capacity}]
"""
_ADVICE = {
    Api.TPU: """\
    # Hosts have no public address. Once the subnetwork has Private Google Access (or NAT), say so:
    # egress: private_google_access # or nat
    # Tried in order: reservation, spot, preemptible, on_demand or flex_start.""",
    Api.COMPUTE: """\
    # Hosts have no public address, and install Docker from Ubuntu's mirrors as they boot. They need
    # NAT, or enable_public_ip: true, or Private Google Access and a boot_image that has Docker.
    # Once the subnetwork has its route, say so:
    # egress: nat # or private_google_access, with such a boot_image
    # Tried in order: reservation (which must be named), spot, on_demand or flex_start.""",
}
# The last has a default, so it counts only when no other is given.
_AUTH_KEYS = ("slurm_key_secret", "slurm_key_file", "munge_key_file", "munge_key_secret")
_NOT_EMPTY = (*_AUTH_KEYS, "reservation")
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
    add("--api", choices=[api.value for api in Api], help="default: tpu, where it serves the type")
    add("--image", help="the workers' Docker image (required)")
    add("--slices", type=int, default=1, metavar="N", help="the most at once (default: 1)")
    add("--capacity", default="on_demand", metavar="KIND,...", help="default: on_demand")
    add("--reservation", metavar="NAME", help="the one that --capacity reservation draws on")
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
    if empty := next((key for key in _NOT_EMPTY if vars(args)[key] == ""), None):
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
    api = Api(args.api or accelerators.apis_serving(accelerator)[0])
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
        api=f"\n    api: {api.value}" if args.api else "",
        advice=_ADVICE[api],
        hosts=accelerator.hosts,
        node_count=args.slices * accelerator.hosts,
        capacity=_ladder(args, api),
    )


def _ladder(args: argparse.Namespace, api: Api) -> str:
    kinds = [_scalar(kind.strip()) for kind in args.capacity.split(",")]
    flex = [kind for kind in kinds if kind.lower().startswith("flex")]
    reserved = [kind for kind in kinds if kind.lower().startswith("reserv")]
    if args.max_run_duration is not None and not flex:
        raise UsageError("--max-run-duration: applies only to --capacity flex_start")
    if args.reservation and not reserved:
        raise UsageError("--reservation: applies only to --capacity reservation")
    if reserved and api is Api.COMPUTE and not args.reservation:
        raise UsageError("--reservation: is required, as Compute Engine cannot pick one for you")
    rungs = {kind: _rung(kind, "max_run_duration", args.max_run_duration) for kind in flex}
    rungs |= {kind: _rung(kind, "reservation", args.reservation) for kind in reserved}
    return ", ".join(rungs.get(kind, kind) for kind in kinds)


def _rung(kind: str, key: str, text: str | None) -> str:
    return kind if text is None else f"{{kind: {kind}, {key}: {_scalar(text)}}}"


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
