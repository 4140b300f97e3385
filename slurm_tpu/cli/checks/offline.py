"""What is worth saying about a valid config, from the config alone."""

import re
from collections.abc import Iterator

from slurm_tpu.cli.checks.findings import Finding, note, warning
from slurm_tpu.cli.checks.routes import check_routes
from slurm_tpu.cli.checks.warm import check_warm
from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.model import Api, Auth, CapacityEntry, Config, Nodeset, Tier
from slurm_tpu.config.scalars import duration_text
from slurm_tpu.slurm.render.guard import container_mounts

_STOPPABLE_TIERS = (Tier.ON_DEMAND, Tier.RESERVATION)
_FLEX_GENERATIONS = ("v5litepod", "v5p", "v6e", "tpu7x")
_USUAL_FILE_SYSTEMS = ("nfs", "nfs4", "gcsfuse")
# Compute Engine's default account and App Engine's, which Google makes with the Editor role.
_DEFAULT_ACCOUNT = re.compile(r"\d+-compute@developer\.gserviceaccount\.com|.+@appspot\..+")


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
        for check in (
            _size,
            _account,
            _preservation,
            _software,
            _capacity_list,
            _storage,
            _services,
        ):
            yield from check(nodeset)
        yield from check_routes(config, nodeset)
    yield from check_warm(config)


def _auth(auth: Auth) -> Iterator[Finding]:
    if auth.key_secret:
        key = "the munge key" if auth.uses_munge else "slurm.key"
        yield warning(
            "auth",
            f"any job can use its host's service account to read {key} in Secret Manager, "
            "and so become any user",
            "remove auth, and the controller hands the key to each host on TCP port 818; then run "
            "`slurm-tpu render`, wait for the rollout, delete the secret, and rotate the key",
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
            "set CPUs and RealMemory in node_conf",
        )


def _preservation(nodeset: Nodeset) -> Iterator[Finding]:
    if not (nodeset.preserve_tpu and nodeset.preserve_tpu_set):
        return
    fleeting = [_entry_name(entry) for entry in _active(nodeset) if not _can_stop(entry)]
    if nodeset.accelerator.hosts > 1:
        yield note(nodeset.name, "preserve_tpu cannot apply to a pod: an idle slice is deleted")
    elif fleeting:
        kinds = " or ".join(dict.fromkeys(fleeting))
        yield note(nodeset.name, f"preserve_tpu cannot apply to {kinds} TPUs: they are deleted")


def _software(nodeset: Nodeset) -> Iterator[Finding]:
    if "schedmd-slurm-public" in nodeset.docker_image:
        yield note(
            nodeset.name,
            "the default image is old: its Slurm may not talk to your controller, "
            "and it has no JAX or PyTorch",
            "build one from etc/Dockerfile and set docker_image",
        )
    on_tpu_api = Api.TPU in nodeset.apis and nodeset.accelerator.generation == "v6e"
    if on_tpu_api and not nodeset.runtime_version.startswith("v2-"):
        yield warning(
            nodeset.name,
            f"runtime {nodeset.runtime_version} may not support v6e",
            f"set runtime_version: {accelerators.GENERATIONS['v6e'].runtime}",
        )


def _capacity_list(nodeset: Nodeset) -> Iterator[Finding]:
    entries = _active(nodeset)
    slices = nodeset.node_count // nodeset.accelerator.hosts
    room = sum(slices if entry.max_slices is None else entry.max_slices for entry in entries)
    if room < slices:
        message = f"its capacity list allows {room} slices, but it has nodes for {slices}"
        yield warning(nodeset.name, message, "raise max_slices, or lower the node counts")
    waits = sum(entry.max_wait * len(entry.zones) for entry in entries)
    if waits >= nodeset.timeouts.resume_timeout:
        yield warning(
            nodeset.name,
            f"its queues may wait {duration_text(waits)} in all, leaving none for the last entry",
            "shorten max_wait, or raise timeouts.resume_timeout",
        )
    flex = any(entry.kind is Tier.FLEX_START for entry in entries)
    if flex and nodeset.accelerator.generation not in _FLEX_GENERATIONS:
        yield warning(nodeset.name, "Google documents flex_start only for v5e and later")
    if len({resources.region_of(zone) for zone in nodeset.zones}) > 1:
        yield note(nodeset.name, "its zones span regions, and traffic between regions is billed")


def _storage(nodeset: Nodeset) -> Iterator[Finding]:
    # This is no error, which would stop `render`: jobs under srun need no share.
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


def _services(nodeset: Nodeset) -> Iterator[Finding]:
    if nodeset.tpu_service:
        yield note(
            nodeset.name,
            f"service {nodeset.tpu_service.name} owns the TPU, so jobs get no devices, "
            "no privileged mode and no tpu gres",
        )


def _active(nodeset: Nodeset) -> list[CapacityEntry]:
    return [entry for entry in nodeset.capacity if entry.max_slices != 0]


def _can_stop(entry: CapacityEntry) -> bool:
    return (
        entry.kind in _STOPPABLE_TIERS
        and not entry.queued
        and entry.api is Api.TPU
        and not entry.pool
    )


def _entry_name(entry: CapacityEntry) -> str:
    if entry.pool:
        return f"pool {entry.pool}'s"
    if entry.api is Api.COMPUTE:
        return "Compute Engine"
    return "queued" if entry.queued else entry.kind.value
