"""Writes the text of a first config from the flags of `slurm-tpu init`, and sizes its pool."""

import json
import re
from collections.abc import Iterator

from msgspec import Struct

from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.document import ConfigError, quoted
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Accelerator, Api
from slurm_tpu.errors import UsageError

_TEMPLATE = """\
# After each change, run `sudo slurm-tpu install`.

# Nodes are named CLUSTER-NODESET-INDEX.
cluster_name: {cluster_name}
project_id: {project}

# The opt-in: nothing is created, and nothing billed, until this is true.
tpu: {enable}
{slurm}{auth}
network_storage:
  # What jobs share with the rest of the cluster. A batch job's output must go to one of these.
{shares}{pools}
nodesets:
  # Each nodeset is a partition of the same name. Its hosts, and so its jobs, act as the service
  # account {account}, which the script that `install` prints will make.
{nodesets}"""
_CONTROLLER = """\
  # Where workers reach slurmctld, in place of the address in slurm.conf.
  controller: {}
"""
_BIN_DIR = """\
  # Where sinfo and scontrol are.
  bin_dir: {}
"""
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
    # Firewall rules know the hosts by this tag. Without one, they apply to the whole subnetwork.
    tags: [slurm-tpu]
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


class Flags(Struct, frozen=True, kw_only=True):
    """The flags of `init`, and what it read in their place. None means that neither says."""

    project: str
    zone: str
    type: list[str]
    image: str
    cluster_name: str
    enable: bool
    api: str | None
    slices: int | None
    chips: int | None
    capacity: str | None
    reservation: str | None
    max_run_duration: str | None
    nodeset: list[str] | None
    controller: str | None
    bin_dir: str | None
    share: list[str] | None
    munge_key_file: str | None
    munge_key_secret: str | None
    slurm_key_file: str | None
    slurm_key_secret: str | None


class _NewPool(Struct, frozen=True):
    name: str
    chips: int


def starter_config(flags: Flags) -> tuple[str, list[str]]:
    """Returns the text of a valid config, and warnings. Raises UsageError for a bad flag."""
    for name, number in (("slices", flags.slices), ("chips", flags.chips)):
        if number is not None and number < 1:
            raise UsageError(f"--{name}: must be at least 1")
    if empty := next((key for key in _NOT_EMPTY if getattr(flags, key) == ""), None):
        raise UsageError(f"--{empty.replace('_', '-')}: is empty")
    types = _types(flags)
    pool = _pool(flags, types)
    text = _config_text(flags, types, pool)
    try:
        parse_config(text)
    except ConfigError as error:
        sized_by = "--chips" if flags.chips and not flags.slices else "--slices"
        raise UsageError(_in_terms_of_flags(error, sized_by)) from None
    return text, list(_warnings(flags, types, pool))


def repeat_warning(flag: str, earlier: object, later: object) -> str:
    return f"{flag} counts once, so {quoted(str(later))} replaces {quoted(str(earlier))}"


def _warnings(flags: Flags, types: list[Accelerator], pool: _NewPool | None) -> Iterator[str]:
    names = flags.nodeset or []
    if len(types) == 1 and len(set(names)) > 1:
        yield repeat_warning("--nodeset", ", ".join(names[:-1]), names[-1])
    for each in types:
        if (count := _slice_count(flags, each, pool)) < (flags.slices or 0):
            yield f"--slices: the pool has room for only {count} of {each.name}"
    if not flags.share:
        yield (
            "hosts will mount /home from the controller, which must export it over NFS; "
            "pass --share SERVER:/EXPORT if the users' files are elsewhere"
        )
    if pool and not flags.chips:
        yield (
            f"pool {pool.name} has {pool.chips} chips, only what the largest type needs; "
            "check that against the reservation, and pass --chips if it has more"
        )


def _types(flags: Flags) -> list[Accelerator]:
    types = []
    for name in dict.fromkeys(map(accelerators.type_name, ",".join(flags.type).split(","))):
        accelerator = accelerators.find(name)
        if accelerator is None:
            unknown = accelerators.unknown_type(name)
            raise UsageError(f"--type: {unknown.cause}; {unknown.fix}")
        types.append(accelerator)
    return types


def _pool(flags: Flags, types: list[Accelerator]) -> _NewPool | None:
    """Returns the pool, if --chips asks for one or several types share a reservation."""
    generations = dict.fromkeys(each.generation for each in types)
    if flags.reservation and len(generations) > 1:
        cause = f"has chips of one generation, and --type names {' and '.join(generations)}"
        raise UsageError(f"--reservation: {cause}")
    reserved = flags.reservation or any(map(_is_reserved, _kinds(flags)))
    if not flags.chips and not (reserved and len(types) > 1 and len(generations) == 1):
        return None
    largest = max(types, key=lambda each: each.chips)
    if flags.chips and flags.chips < largest.chips:
        raise UsageError(f"--chips: must be at least {largest.chips}, for a {largest.name}")
    chips = flags.chips or largest.chips * (flags.slices or 1)
    return _NewPool(resources.pool_name_for(flags.reservation or ""), chips)


def _config_text(flags: Flags, types: list[Accelerator], pool: _NewPool | None) -> str:
    auth_key = next((key for key in _AUTH_KEYS if getattr(flags, key) is not None), None)
    shares = "".join(map(_share_text, flags.share or [_DEFAULT_SHARE]))
    named = zip(_nodeset_names(flags.nodeset or [], types), types, strict=True)
    check = "" if flags.chips else _CHECK_CHIPS
    return _TEMPLATE.format(
        cluster_name=_scalar(flags.cluster_name),
        project=_scalar(flags.project),
        slurm=_slurm_text(flags),
        enable=json.dumps(flags.enable),
        auth=_AUTH.format(key=auth_key, value=_scalar(getattr(flags, auth_key)))
        if auth_key
        else "",
        shares=shares if flags.share else _CHECK_SHARE + shares,
        account=resources.worker_account(_scalar(flags.project)),
        pools=_POOLS.format(name=pool.name, chips=pool.chips, check=check) if pool else "",
        nodesets="\n".join(_nodeset_text(flags, name, each, pool) for name, each in named),
    )


def _slurm_text(flags: Flags) -> str:
    values = {_CONTROLLER: flags.controller, _BIN_DIR: flags.bin_dir}
    keys = "".join(text.format(_scalar(value)) for text, value in values.items() if value)
    return keys and f"\nslurm:\n{keys}"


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
    if len(types) == 1 or not given:
        return [(given[-1] if given else "") or each.name for each in types]
    names = ",".join(given).split(",")
    if len(names) == 1:
        return [f"{names[0]}-{each.name}" for each in types]
    if len(names) != len(types):
        raise UsageError(f"--nodeset: give one for each of the {len(types)} types, or one prefix")
    return names


def _nodeset_text(flags: Flags, name: str, accelerator: Accelerator, pool: _NewPool | None) -> str:
    api = Api(flags.api or accelerators.apis_serving(accelerator)[0])
    return _NODESET.format(
        nodeset=_scalar(name),
        zone=_scalar(flags.zone),
        image=_scalar(flags.image),
        type=accelerator.name,
        api=f"\n    api: {api.value}" if flags.api else "",
        advice=_ADVICE[api],
        hosts=accelerator.hosts,
        node_count=_slice_count(flags, accelerator, pool) * accelerator.hosts,
        capacity=_capacity_list(flags, api, pool),
    )


def _slice_count(flags: Flags, accelerator: Accelerator, pool: _NewPool | None) -> int:
    """Returns --slices, or else as many as fill the pool, but no more than capacity could give."""
    if pool is None:
        return flags.slices or 1
    fit, kinds = pool.chips // accelerator.chips, _kinds(flags)
    only_pooled = _pooled_kinds(kinds) == kinds
    return min(flags.slices or fit, fit) if only_pooled else flags.slices or fit


def _kinds(flags: Flags) -> list[str]:
    default = "reservation" if flags.reservation else "on_demand"
    written = default if flags.capacity is None else flags.capacity
    return [_scalar(kind.strip()) for kind in written.split(",")]


def _is_reserved(kind: str) -> bool:
    return kind.lower().startswith("reserv")


def _pooled_kinds(kinds: list[str]) -> list[str]:
    """Returns the kinds of capacity that the pool limits: the reservation, or else all of them."""
    return list(filter(_is_reserved, kinds)) or kinds


def _capacity_list(flags: Flags, api: Api, pool: _NewPool | None) -> str:
    kinds = _kinds(flags)
    flex = [kind for kind in kinds if kind.lower().startswith("flex")]
    reserved = list(filter(_is_reserved, kinds))
    if flags.max_run_duration is not None and not flex:
        raise UsageError("--max-run-duration: applies only to --capacity flex_start")
    if flags.reservation and not reserved:
        raise UsageError("--reservation: applies only to --capacity reservation")
    if reserved and api is Api.COMPUTE and not flags.reservation:
        raise UsageError("--reservation: is required, as Compute Engine cannot pick one for you")
    return ", ".join(
        _entry(
            kind,
            max_run_duration=flags.max_run_duration if kind in flex else None,
            reservation=flags.reservation if kind in reserved else None,
            pool=pool.name if pool and kind in _pooled_kinds(kinds) else None,
        )
        for kind in kinds
    )


def _entry(kind: str, **keys: str | None) -> str:
    more = "".join(f", {key}: {_scalar(text)}" for key, text in keys.items() if text is not None)
    return f"{{kind: {kind}{more}}}" if more else kind


def _scalar(text: str) -> str:
    """Returns the text as a YAML scalar, in quotes unless YAML is sure to read it unchanged."""
    plain = re.fullmatch(r"[\w/]([\w./:@-]*\w)?", text, re.ASCII) and text.lower() != "null"
    return text if plain else json.dumps(text)


def _in_terms_of_flags(error: ConfigError, sized_by: str) -> str:
    """Returns the problems, each under its flag. `sized_by` is the flag that gave node counts."""
    flag_of = _FLAG_OF_KEY | dict.fromkeys(("node_count_dynamic_max", "nodesets"), sized_by)
    lines = []
    for problem in error.problems:
        key = problem.key.rpartition(".")[2]
        flag = flag_of.get(key, "--" + key.replace("_", "-"))
        lines.append("; ".join(filter(None, (f"{flag}: {problem.cause}", problem.fix))))
    return "\n".join(dict.fromkeys(lines))
