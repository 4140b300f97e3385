"""Write a short, commented, valid config, with a nodeset for each TPU type.

Several types on one reservation get a pool, through which they share its chips.

examples:
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --share 10.0.0.2:/home \\
      --out /etc/slurm/slurm-tpu.yaml
  slurm-tpu init --project my-project --zone us-central1-c --type tpu7x-32 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --reservation big
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-8,v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --reservation big --chips 64
  slurm-tpu init --schema > slurm-tpu.schema.json     the JSON Schema, for an editor
"""

import argparse
import json
import re
import socket

from msgspec import Struct

from slurm_tpu.cli import output
from slurm_tpu.cli.new_config import add_output_options, write_config, write_text
from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Accelerator, Api
from slurm_tpu.config.names import pool_name_for
from slurm_tpu.config.problems import ConfigError, quoted
from slurm_tpu.config.schema import schema_text
from slurm_tpu.errors import UsageError
from slurm_tpu.words import printable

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
{auth}
network_storage:
  # What jobs share with the rest of the cluster. A batch job's output must go to one of these.
{shares}{pools}
nodesets:
  # Each nodeset is a partition of the same name. Its hosts, and so its jobs, act as the service
  # account {account}, which must exist.
{nodesets}"""
_AUTH = """
auth:
  # Without this, the controller hands Slurm's key to each booting host.
  {key}: {value}
"""
_DEFAULT_SHARE = "$controller:/home"
_CHECK_SHARE = "  # CHECK THIS: the controller must export /home over NFS, or no host will boot.\n"
_SHARE = re.compile(
    r"(?:(?P<bucket>gs://[^:]+)|(?P<server>\[[^]]+\]|[^:/]+):(?P<export>/(?!/)[^:]*))"
    r"(?::(?P<folder>[^:]+))?"
)
_POOLS = """
pools:
  # The chips that the nodesets share. Idle slices make way for a job that needs them.{check}
  {name}: {{chips: {chips}}}
"""
_CHECK_CHIPS = """
  # CHECK THIS: it is only what the largest type needs. Set it to the reservation's chips, which
  # `slurm-tpu check` reports, and raise each node_count_dynamic_max to match."""
_NODESET = """\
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
_AUTH_KEYS = ("slurm_key_secret", "slurm_key_file", "munge_key_file", "munge_key_secret")
_NOT_EMPTY = (*_AUTH_KEYS, "reservation")
_FLAG_OF_KEY = {
    "project_id": "--project",
    "nodeset_name": "--nodeset",
    "node_type": "--type",
    "docker_image": "--image",
    "kind": "--capacity",
    **dict.fromkeys(("server_ip", "remote_mount", "local_mount"), "--share"),
}


class _NewPool(Struct, frozen=True):
    name: str
    chips: int


class _LastCounts(argparse.Action):
    """Stores a flag's value, and says so when that replaces an earlier one."""

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: object, *__: object
    ) -> None:
        given = vars(args).setdefault("given", {})
        if given.get(self.dest, value) != value:
            _warn_of_repeat(self.option_strings[0], given[self.dest], value)
        given[self.dest] = vars(args)[self.dest] = value


def _warn_of_repeat(flag: str, earlier: object, later: object) -> None:
    output.warn(f"{flag} counts once, so {quoted(str(later))} replaces {quoted(str(earlier))}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _LastCounts)
    add = parser.add_argument
    add("--project", metavar="ID", help="the Google Cloud project (required)")
    add("--zone", help="such as us-east5-b (required)")
    add("--type", action="append", metavar="TYPE,...", help="such as v6e-16; may repeat (required)")
    add("--api", choices=[api.value for api in Api], help="default: tpu, where it serves the type")
    add("--image", help="the workers' Docker image (required)")
    add(
        "--slices",
        type=int,
        metavar="N",
        help="of each type, at most (default: 1, or a pool's fill)",
    )
    add("--capacity", metavar="KIND,...", help="default: on_demand, or else --reservation")
    add("--reservation", metavar="NAME", help="the one that --capacity reservation draws on")
    add("--chips", type=int, metavar="N", help="the size of the pool that the types share")
    add("--max-run-duration", metavar="TIME", help="how long a flex_start slice lives, such as 12h")
    add("--cluster-name", default="tpu", metavar="NAME", help="begins node names (default: tpu)")
    add(
        "--nodeset",
        action="append",
        metavar="NAME",
        help="also the partition's name (default: the type); one for each type, or one prefix",
    )
    add("--controller", metavar="HOST[:PORT]", help="default: this machine")
    add(
        "--share",
        action="append",
        metavar="SHARE",
        help="SERVER:/EXPORT[:/FOLDER] or gs://BUCKET:/FOLDER, to mount on every host; may repeat "
        "(default: the controller's /home)",
    )
    by_default = "With none of these, the controller hands the key to each booting host."
    key = parser.add_argument_group("Slurm's key", by_default).add_mutually_exclusive_group()
    key.add_argument("--munge-key-file", metavar="PATH", help="a root-only file on the workers")
    key.add_argument("--slurm-key-file", metavar="PATH", help="the same, for AuthType=auth/slurm")
    key.add_argument("--munge-key-secret", metavar="NAME", help="unsafe: every job can read it")
    key.add_argument("--slurm-key-secret", metavar="NAME", help="the same, for AuthType=auth/slurm")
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
    for name in ("slices", "chips"):
        if vars(args)[name] is not None and vars(args)[name] < 1:
            raise UsageError(f"--{name}: must be at least 1")
    if empty := next((key for key in _NOT_EMPTY if vars(args)[key] == ""), None):
        raise UsageError(f"--{empty.replace('_', '-')}: is empty")
    types = _types(args)
    pool = _pool(args, types)
    text = _config_text(args, types, pool)
    sized_by = "--chips" if args.chips and not args.slices else "--slices"
    try:
        parse_config(text)
    except ConfigError as error:
        raise UsageError(_in_terms_of_flags(error, sized_by)) from None
    write_config(text, args)
    if not args.share:
        output.warn(
            "hosts will mount /home from the controller, which must export it over NFS; "
            "pass --share SERVER:/EXPORT if the users' files are elsewhere"
        )
    if pool and not args.chips:
        output.warn(
            f"pool {pool.name} has {pool.chips} chips, only what the largest type needs; "
            "check that against the reservation, and pass --chips if it has more"
        )
    return 0


def _types(args: argparse.Namespace) -> list[Accelerator]:
    types = []
    for name in dict.fromkeys(map(accelerators.type_name, ",".join(args.type).split(","))):
        accelerator = accelerators.find(name)
        if accelerator is None:
            unknown = accelerators.unknown_type(name)
            raise UsageError(f"--type: {unknown.cause}; {unknown.fix}")
        types.append(accelerator)
    return types


def _pool(args: argparse.Namespace, types: list[Accelerator]) -> _NewPool | None:
    """The pool, if --chips asks for one or several types share a reservation."""
    generations = dict.fromkeys(each.generation for each in types)
    if args.reservation and len(generations) > 1:
        cause = f"has chips of one generation, and --type names {' and '.join(generations)}"
        raise UsageError(f"--reservation: {cause}")
    reserved = args.reservation or any(map(_is_reserved, _kinds(args)))
    if not args.chips and not (reserved and len(types) > 1 and len(generations) == 1):
        return None
    largest = max(types, key=lambda each: each.chips)
    if args.chips and args.chips < largest.chips:
        raise UsageError(f"--chips: must be at least {largest.chips}, for a {largest.name}")
    chips = args.chips or largest.chips * (args.slices or 1)
    return _NewPool(pool_name_for(args.reservation or ""), chips)


def _config_text(args: argparse.Namespace, types: list[Accelerator], pool: _NewPool | None) -> str:
    auth_key = next((key for key in _AUTH_KEYS if vars(args)[key] is not None), None)
    shares = "".join(map(_share_text, args.share or [_DEFAULT_SHARE]))
    named = zip(_nodeset_names(args.nodeset or [], types), types, strict=True)
    check = "" if args.chips else _CHECK_CHIPS
    return TEMPLATE.format(
        cluster_name=_scalar(args.cluster_name),
        project=_scalar(args.project),
        controller=_scalar(args.controller or socket.gethostname()),
        enable=json.dumps(args.enable),
        auth=_AUTH.format(key=auth_key, value=_scalar(vars(args)[auth_key])) if auth_key else "",
        shares=shares if args.share else _CHECK_SHARE + shares,
        account=printable(resources.worker_account(args.project)),
        pools=_POOLS.format(name=pool.name, chips=pool.chips, check=check) if pool else "",
        nodesets="\n".join(_nodeset_text(args, name, each, pool) for name, each in named),
    )


def _share_text(written: str) -> str:
    share = _SHARE.fullmatch(written)
    if not share or not (share["folder"] or share["export"]):
        forms = "SERVER:/EXPORT[:/FOLDER] or gs://BUCKET:/FOLDER"
        raise UsageError(f"--share: {quoted(written)} is not {forms}")
    keys = {
        "server_ip": share["server"],
        "remote_mount": share["bucket"] or share["export"],
        "local_mount": share["folder"] or share["export"],
    }
    entries = ", ".join(f"{key}: {_scalar(text)}" for key, text in keys.items() if text)
    return f"  - {{{entries}}}\n"


def _nodeset_names(given: list[str], types: list[Accelerator]) -> list[str]:
    if len(types) == 1 and len(set(given)) > 1:
        _warn_of_repeat("--nodeset", ", ".join(given[:-1]), given[-1])
    if len(types) == 1 or not given:
        return [(given[-1] if given else "") or each.name for each in types]
    names = ",".join(given).split(",")
    if len(names) == 1:
        return [f"{names[0]}-{each.name}" for each in types]
    if len(names) != len(types):
        raise UsageError(f"--nodeset: give one for each of the {len(types)} types, or one prefix")
    return names


def _nodeset_text(
    args: argparse.Namespace, name: str, accelerator: Accelerator, pool: _NewPool | None
) -> str:
    api = Api(args.api or accelerators.apis_serving(accelerator)[0])
    return _NODESET.format(
        nodeset=_scalar(name),
        zone=_scalar(args.zone),
        image=_scalar(args.image),
        type=accelerator.name,
        api=f"\n    api: {api.value}" if args.api else "",
        advice=_ADVICE[api],
        hosts=accelerator.hosts,
        node_count=_slice_count(args, accelerator, pool) * accelerator.hosts,
        capacity=_capacity_list(args, api, pool),
    )


def _slice_count(args: argparse.Namespace, accelerator: Accelerator, pool: _NewPool | None) -> int:
    """--slices, or else as many as fill the pool. Never more than the capacity list could give."""
    asked: int | None = args.slices
    if pool is None:
        return asked or 1
    fit, kinds = pool.chips // accelerator.chips, _kinds(args)
    if asked and asked > fit and _pooled_kinds(kinds) == kinds:
        output.warn(f"--slices: the pool has room for only {fit} of {accelerator.name}")
        return fit
    return asked or fit


def _kinds(args: argparse.Namespace) -> list[str]:
    default = "reservation" if args.reservation else "on_demand"
    written = default if args.capacity is None else args.capacity
    return [_scalar(kind.strip()) for kind in written.split(",")]


def _is_reserved(kind: str) -> bool:
    return kind.lower().startswith("reserv")


def _pooled_kinds(kinds: list[str]) -> list[str]:
    """A pool stands for the reservation. Where there is none, it limits the whole capacity list."""
    return list(filter(_is_reserved, kinds)) or kinds


def _capacity_list(args: argparse.Namespace, api: Api, pool: _NewPool | None) -> str:
    kinds = _kinds(args)
    flex = [kind for kind in kinds if kind.lower().startswith("flex")]
    reserved = list(filter(_is_reserved, kinds))
    if args.max_run_duration is not None and not flex:
        raise UsageError("--max-run-duration: applies only to --capacity flex_start")
    if args.reservation and not reserved:
        raise UsageError("--reservation: applies only to --capacity reservation")
    if reserved and api is Api.COMPUTE and not args.reservation:
        raise UsageError("--reservation: is required, as Compute Engine cannot pick one for you")
    return ", ".join(
        _entry(
            kind,
            max_run_duration=args.max_run_duration if kind in flex else None,
            reservation=args.reservation if kind in reserved else None,
            pool=pool.name if pool and kind in _pooled_kinds(kinds) else None,
        )
        for kind in kinds
    )


def _entry(kind: str, **keys: str | None) -> str:
    more = "".join(f", {key}: {_scalar(text)}" for key, text in keys.items() if text is not None)
    return f"{{kind: {kind}{more}}}" if more else kind


def _scalar(text: str) -> str:
    """The text as a YAML scalar: quoted, unless YAML is sure to read it as it stands."""
    plain = re.fullmatch(r"[\w/]([\w./:@-]*\w)?", text, re.ASCII) and text.lower() != "null"
    return text if plain else json.dumps(text)


def _in_terms_of_flags(error: ConfigError, sized_by: str) -> str:
    """The problems, each under its flag. `sized_by` is the one that gave the node counts."""
    flags = _FLAG_OF_KEY | dict.fromkeys(("node_count_dynamic_max", "nodesets"), sized_by)
    lines = []
    for problem in error.problems:
        key = problem.key.rpartition(".")[2]
        flag = flags.get(key, "--" + key.replace("_", "-"))
        lines.append("; ".join(filter(None, (f"{flag}: {problem.cause}", problem.fix))))
    return "\n".join(dict.fromkeys(lines))
