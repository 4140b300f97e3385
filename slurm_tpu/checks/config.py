"""Checks a valid config for risks and surprises, without asking Slurm or the cloud."""

import ipaddress
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from slurm_tpu import words
from slurm_tpu.checks.finding import Finding, note, warning
from slurm_tpu.config import accelerators, hours, resources
from slurm_tpu.config.model import Api, Auth, Config, Egress, Nodeset, Tier, can_be_stopped
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.config.shapes import duration_text
from slurm_tpu.slurm.render.guard import container_mounts
from slurm_tpu.worker import storage
from slurm_tpu.worker.docker import GOOGLE_REGISTRY

_FLEX_GENERATIONS = ("v5litepod", "v5p", "v6e", "tpu7x")
_USUAL_FILE_SYSTEMS = ("nfs", "nfs4", "gcsfuse")
# Compute Engine's default account and App Engine's, which Google makes with the Editor role.
_DEFAULT_ACCOUNT = re.compile(r"\d+-compute@developer\.gserviceaccount\.com|.+@appspot\..+")
_RouteNeed = tuple[Egress | None, str]  # the route, or None inside the VPC, and what it is for
_LONGEST_COMPILE = 900  # seconds; nine minutes have been reported
_DOCKER_HUB = "docker.io"
_PRIVATE_DOMAINS = (".internal", ".local")
# Cloud NAT turns Private Google Access on for the addresses that it serves.
_ROUTES_GIVEN_BY = {
    None: (),
    Egress.PRIVATE_GOOGLE_ACCESS: (Egress.PRIVATE_GOOGLE_ACCESS,),
    Egress.NAT: (Egress.PRIVATE_GOOGLE_ACCESS, Egress.NAT),
}
_ROUTE_NAMES = {Egress.PRIVATE_GOOGLE_ACCESS: "Private Google Access", Egress.NAT: "NAT"}


def check_config(config: Config) -> Iterator[Finding]:
    if not config.tpu:
        yield note("tpu", "TPUs are off, so no job can create one", "set tpu: true")
    if not config.nodesets:
        yield note("nodesets", "there are none, so every TPU of this cluster will be released")
    yield from _auth(config.auth)
    if config.endpoints.insecure:
        yield note("endpoints", "insecure: true sends plain text and no credentials")
    if "@" in config.endpoints.proxy:
        fix = "let only SlurmUser and admins read the config"
        yield note("endpoints", "the proxy's URL holds a login", fix)
    for nodeset in config.nodesets:
        for check in (_size, _account, _preserve_tpu, _software, _capacity_list, _storage, _idle):
            yield from check(nodeset)
        if service := nodeset.tpu_service:
            lost = "no devices, no privileged mode and no tpu gres"
            yield note(nodeset.name, f"service {service.name} owns the TPU, so jobs get {lost}")
        yield from _routes(config, nodeset)
    yield from check_warm(config)


def _idle(nodeset: Nodeset) -> Iterator[Finding]:
    if 0 < (limit := nodeset.idle_jobs.cancel_after) < _LONGEST_COMPILE:
        message = f"idle_jobs cancels after {duration_text(limit)}; a job may compile for longer"
        yield warning(nodeset.name, message, "raise cancel_after")


def check_warm(config: Config) -> Iterator[Finding]:
    """Notes what `keep_warm` costs, and each pool that is too small for its warm slices."""
    yield from (_warm_cost(config, each) for each in config.nodesets if each.keep_warm.slices)
    for name, pool in config.pools.items():
        members = [each for each in config.nodesets if each.only_pool == name]
        wanted = config.static_chips(name) + _most_warm_chips(members)
        if wanted > pool.chips:
            yield note(
                f"pool {name}",
                f"its warm and static slices want {wanted} chips at once, and it has {pool.chips}, "
                "so some will not be kept warm",
                "lower keep_warm, or raise the pool's chips",
            )


def check_warm_start(config: Config, reconciling: bool) -> Iterator[Finding]:
    if not reconciling and any(each.keep_warm.slices for each in config.nodesets):
        yield note(
            "keep_warm",
            "no reconciler is running, so warm slices will not start or end on time",
            "run `sudo slurm-tpu install`, which starts one",
        )


def _auth(auth: Auth) -> Iterator[Finding]:
    if auth.key_secret:
        key = "the munge key" if auth.uses_munge else "slurm.key"
        yield warning(
            "auth",
            f"any job can use its host's service account to read {key} in Secret Manager, "
            "and so become any user",
            "remove auth, and the controller hands the key to each host on TCP port 818; then run "
            "`sudo slurm-tpu install`, await the rollout, delete the secret, and rotate the key",
        )


def _account(nodeset: Nodeset) -> Iterator[Finding]:
    email = nodeset.service_account.email
    if not email or _DEFAULT_ACCOUNT.fullmatch(email):
        yield warning(
            nodeset.name,
            "its jobs can act as the project's default service account, which often has the "
            "Editor role and can then take over any host",
            f"create {resources.worker_account(nodeset.project_id)} with only the roles that "
            "jobs may have, and remove service_account.email",
        )


def _size(nodeset: Nodeset) -> Iterator[Finding]:
    accelerator = nodeset.accelerator
    if not nodeset.node_count:
        fix = f"set node_count_dynamic_max to a multiple of {accelerator.hosts}"
        yield warning(nodeset.name, "it has no nodes", fix)
    if nodeset.node_count_static:
        yield note(nodeset.name, "its static nodes are kept up, and billed, with or without jobs")
    if accelerator.generation not in accelerators.GENERATIONS and "CPUs" not in nodeset.node_conf:
        yield note(
            nodeset.name,
            f"{accelerator.name} is not a known type, so a host declares only {accelerator.cpus} "
            f"CPUs, {accelerator.memory_mb} MB and {accelerator.chips_per_host} chips",
            "set CPUs and RealMemory in node_conf, as `slurmd -C` prints them on a host",
        )


def _preserve_tpu(nodeset: Nodeset) -> Iterator[Finding]:
    """Notes the TPUs that an explicit `preserve_tpu: true` cannot keep."""
    if not (nodeset.preserve_tpu and nodeset.preserve_tpu_set):
        return
    if nodeset.accelerator.hosts > 1:
        yield note(nodeset.name, "preserve_tpu cannot apply to a pod: an idle slice is deleted")
    elif deleted := dict.fromkeys(_kinds_never_stopped(nodeset)):
        kinds = " or ".join(deleted)
        yield note(nodeset.name, f"preserve_tpu cannot apply to {kinds} TPUs: they are deleted")


def _kinds_never_stopped(nodeset: Nodeset) -> Iterator[str]:
    """Yields a word for each capacity entry whose idle TPUs are deleted and never stopped."""
    for entry in nodeset.active_capacity:
        if entry.pool:
            yield f"pool {entry.pool}'s"
        elif entry.api is Api.COMPUTE:
            yield "Compute Engine"
        elif not can_be_stopped(entry.kind, nodeset.accelerator.hosts, entry.queued):
            yield "queued" if entry.queued else entry.kind.value


def _software(nodeset: Nodeset) -> Iterator[Finding]:
    if "schedmd-slurm-public" in nodeset.docker_image:
        yield note(
            nodeset.name,
            "the default image is old: its Slurm may not talk to your controller, "
            "and it has no JAX or PyTorch",
            "build one from `slurm-tpu print dockerfile` and set docker_image",
        )
    on_tpu_api = Api.TPU in nodeset.apis and nodeset.accelerator.generation == "v6e"
    if on_tpu_api and not nodeset.runtime_version.startswith("v2-"):
        yield warning(
            nodeset.name,
            f"runtime {nodeset.runtime_version} may not support v6e",
            f"set runtime_version: {accelerators.GENERATIONS['v6e'].runtime}",
        )


def _capacity_list(nodeset: Nodeset) -> Iterator[Finding]:
    entries = nodeset.active_capacity
    slices = nodeset.node_count // nodeset.accelerator.hosts
    room = sum(slices if entry.max_slices is None else entry.max_slices for entry in entries)
    if room < slices:
        message = f"its capacity list allows {room} slices, but it has nodes for {slices}"
        yield warning(nodeset.name, message, "raise max_slices, or lower the node counts")
    waits = sum(entry.max_wait * len(entry.zones) for entry in entries)
    if waits >= nodeset.timeouts.resume_timeout:
        yield warning(
            nodeset.name,
            f"its queues may wait {duration_text(waits)} in all, so its last entry gets no time",
            "shorten max_wait, or raise timeouts.resume_timeout",
        )
    flex = any(entry.kind is Tier.FLEX_START for entry in entries)
    if flex and nodeset.accelerator.generation not in _FLEX_GENERATIONS:
        yield warning(nodeset.name, "Google documents flex_start only for v5e and later")
    if len({resources.region_of(zone) for zone in nodeset.zones}) > 1:
        yield note(nodeset.name, "its zones span regions, and traffic between regions is billed")


def _storage(nodeset: Nodeset) -> Iterator[Finding]:
    # An error would stop `render`, and jobs under srun need no share, so this is a warning.
    if not any(container_mounts(nodeset).values()):
        yield warning(
            nodeset.name,
            "it has no shared folder that jobs can write to, and a batch job whose output would "
            "stay on a host is refused",
            "add the users' homes, or another writable share, to network_storage",
        )
    for disk in nodeset.data_disks:
        name = disk.source.rpartition("/")[2]
        if disk.read_only:
            yield note(nodeset.name, f"disk {name} is attached read-only")
        elif disk.may_be_blank:
            message = f"disk {name} is mounted at {disk.mount} only if it has a file system"
            yield note(nodeset.name, message, "format: true makes one on a blank disk")
    for share in nodeset.network_storage:
        if share.fs_type not in _USUAL_FILE_SYSTEMS:
            message = f"{share.local_mount} needs the TPU VM to have a {share.fs_type} client"
            yield note(nodeset.name, message)


def _routes(config: Config, nodeset: Nodeset) -> Iterator[Finding]:
    """Warns of each route out of the VPC that a boot needs and `egress` does not declare."""
    if nodeset.enable_public_ip:
        return
    needs = list(dict.fromkeys(route_needs(config, nodeset)))
    for route in Egress:
        purposes = [purpose for needed, purpose in needs if needed is route]
        if purposes and route not in _ROUTES_GIVEN_BY[nodeset.egress]:
            yield warning(
                nodeset.name,
                f"its hosts have no public address, so a boot needs {_ROUTE_NAMES[route]} "
                f"to {' and to '.join(purposes)}",
                f"give the subnetwork {_ROUTE_NAMES[route]} and set egress: {route.value}, "
                "or set enable_public_ip: true",
            )


def route_needs(config: Config, nodeset: Nodeset) -> Iterator[_RouteNeed]:
    """Yields each thing that a boot fetches, with the route that it takes."""
    if Api.COMPUTE in nodeset.apis and not nodeset.boot_image:
        yield Egress.NAT, "install Docker with apt, unless boot_image names an image that has it"
    if config.auth.key_secret:
        host = urlsplit(config.endpoints.secret_manager).hostname or ""
        yield _route_to(host), "read the key from Secret Manager"
    for image in (nodeset.docker_image, *(service.image for service in nodeset.services)):
        registry = _registry(image)
        yield _route_to(registry), f"pull from {registry}"
    for share in nodeset.network_storage:
        if share.fs_type == "gcsfuse":
            yield Egress.PRIVATE_GOOGLE_ACCESS, f"mount the bucket at {share.local_mount}"
        elif share.fs_type in storage.NFS_TYPES and storage.needs_client(
            share.fs_type, share.mount_options
        ):
            yield Egress.NAT, f"install nfs-common with apt for {share.local_mount}"


def _registry(image: str) -> str:
    """Returns the host of an image's registry, by the rule that Docker uses."""
    first, slash, _ = image.partition("/")
    is_host = "." in first or ":" in first or first == "localhost" or first != first.lower()
    return first.partition(":")[0].lower() if slash and is_host else _DOCKER_HUB


def _route_to(host: str) -> Egress | None:
    if GOOGLE_REGISTRY.fullmatch(host) or host.endswith(".googleapis.com"):
        return Egress.PRIVATE_GOOGLE_ACCESS
    return None if _is_private(host) else Egress.NAT


def _is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def _warm_cost(config: Config, nodeset: Nodeset) -> Finding:
    """Notes what the warm slices cost on each tier, and in each region, that they may use."""
    warm = nodeset.keep_warm
    chips = warm.slices * nodeset.accelerator.chips
    costs = ", or ".join(
        f"{'an unknown price' if price is None else words.dollars(price * chips)} an hour"
        f" on {tier.value} in {region}"
        for (tier, region), price in nodeset_prices(config, nodeset).items()
    )
    held = f"{words.count(warm.slices, 'slice')} awake ({hours.text(warm.during)})"
    return note(nodeset.name, f"keep_warm holds {held}" + (f", for {costs}" if costs else ""))


def _most_warm_chips(nodesets: list[Nodeset]) -> int:
    """Returns the most warm chips wanted at once. The peak is at the start of some hours."""
    starts = {0, *(start for each in nodesets for start, _ in each.keep_warm.during)}
    return max(sum(_warm_chips(each, start) for each in nodesets) for start in starts)


def _warm_chips(nodeset: Nodeset, since_monday: int) -> int:
    warm = nodeset.keep_warm
    wanted = not warm.during or hours.include(warm.during, since_monday)
    return warm.slices * nodeset.accelerator.chips if wanted else 0
