"""Checks the paths and the cloud's resources that a boot needs, and that slurm-tpu does not make.

What could not be looked up is a warning, because hosts may use what the controller cannot read.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from slurm_tpu.checks.finding import Finding, error, note, ok, warning
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.lookups import Lookups, Resource
from slurm_tpu.config.model import Api, Config, Egress, Nodeset
from slurm_tpu.core.model.cloud import FaultKind

# The top folders in which a host's own system has files.
_SYSTEM_FOLDERS = (
    "bin",
    "dev",
    "etc",
    "lib",
    "opt",
    "proc",
    "run",
    "sbin",
    "sys",
    "tmp",
    "usr",
    "var",
)
_ACCOUNT_DOMAIN = ".iam.gserviceaccount.com"
_VIEWER = "roles/compute.viewer"
_AT_ONCE = 8


@dataclass(frozen=True)
class _Need:
    subject: str
    what: str  # its kind and its name
    look_up: Callable[[], Resource | None]
    fix: str  # if it does not exist
    role: str  # which lets the controller read it; "" if Google admits to anyone that it is missing
    flaw: Callable[[Resource], Finding | None] = lambda _: None


def check_paths(config: Config) -> Iterator[Finding]:
    """Reports the key file and the containers' mounts that a new host will not have."""
    for nodeset in config.nodesets:
        if (key := config.auth.key_file) and not _is_on_volume(key, nodeset):
            message = f"the key file {key} is on none of its shares or data disks"
            if _has_own_image(nodeset):
                yield note(nodeset.name, f"{message}, so its boot_image must have it")
            else:
                fix = "remove auth, and the controller hands the key to each host"
                yield error(nodeset.name, f"{message}, so no host can boot", fix)
        mounts = (*nodeset.container.mounts, *(m for s in nodeset.services for m in s.mounts))
        for source in dict.fromkeys(mount.source for mount in mounts):
            if not (_is_on_volume(source, nodeset) or _may_be_on_boot_disk(source, nodeset)):
                message = f"it mounts {source}, which is on none of its shares or data disks"
                fix = "correct the path, or add it to network_storage; a host without it fails"
                yield warning(nodeset.name, message, fix)


def check_resources(config: Config, lookups: Lookups) -> Iterator[Finding]:
    """Looks up the secret, and each nodeset's network, account, disks and buckets."""
    needs = [*_secret(config, lookups)]
    needs += (need for nodeset in config.nodesets for need in _needs(nodeset, lookups))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(_judge, needs)


def _is_on_volume(path: str, nodeset: Nodeset) -> bool:
    volumes = [share.local_mount for share in nodeset.network_storage]
    volumes += (disk.mount for disk in nodeset.data_disks if disk.mount)
    return any(map(PurePosixPath(path).is_relative_to, volumes))


def _has_own_image(nodeset: Nodeset) -> bool:
    return bool(nodeset.boot_image) and {e.api for e in nodeset.active_capacity} <= {Api.COMPUTE}


def _may_be_on_boot_disk(path: str, nodeset: Nodeset) -> bool:
    top = path.lstrip("/").partition("/")[0]
    return top in ("", *_SYSTEM_FOLDERS) or _has_own_image(nodeset)


def _judge(need: _Need) -> Finding:
    try:
        found = need.look_up()
    except CloudError as failure:
        is_denied = failure.fault.kind is FaultKind.PERMISSION
        if is_denied and not need.role:
            return note(need.subject, f"the controller may not read {need.what}, and need not")
        fix = f"give the controller's account {need.role}" if is_denied else "try again"
        return warning(need.subject, f"cannot tell whether {need.what} exists: {failure}", fix)
    if found is None:
        return error(need.subject, f"there is no {need.what}", need.fix)
    return need.flaw(found) or ok(need.subject, f"{need.what} exists")


def _secret(config: Config, lookups: Lookups) -> Iterator[_Need]:
    def flaw(version: Resource) -> Finding | None:
        if version.state == "ENABLED":
            return None
        return error("auth", f"secret {path} is {version.state}", "add a version with the key")

    if path := config.auth.key_secret:
        look_up, fix = partial(lookups.secret_version, path), "correct its name, or remove auth"
        yield _Need("auth", f"secret {path}", look_up, fix, "roles/secretmanager.viewer", flaw)


def _needs(nodeset: Nodeset, lookups: Lookups) -> Iterator[_Need]:
    yield _network(nodeset, lookups)
    yield from _account(nodeset, lookups)
    for disk in nodeset.data_disks:
        look_up = partial(lookups.compute, disk.source)
        yield _Need(nodeset.name, f"disk {disk.source}", look_up, "correct data_disks", _VIEWER)
    for share in nodeset.network_storage:
        if share.is_bucket:
            name = share.remote_mount.removeprefix("gs://").strip("/").partition("/")[0]
            look_up = partial(lookups.bucket, name)
            yield _Need(nodeset.name, f"bucket {name}", look_up, "correct remote_mount", "")


def _network(nodeset: Nodeset, lookups: Lookups) -> _Need:
    if path := nodeset.subnetwork:
        look_up, flaw = partial(lookups.compute, path), partial(_subnetwork_flaw, nodeset)
        return _Need(nodeset.name, f"subnetwork {path}", look_up, "correct its name", _VIEWER, flaw)
    path = nodeset.network or f"projects/{nodeset.project_id}/global/networks/default"
    fix = "set network or subnetwork to one that exists"
    return _Need(nodeset.name, f"network {path}", partial(lookups.compute, path), fix, _VIEWER)


def _subnetwork_flaw(nodeset: Nodeset, found: Resource) -> Finding | None:
    what, network = f"subnetwork {nodeset.subnetwork}", found.network.rpartition("/")[2]
    if nodeset.network and nodeset.network.rpartition("/")[2] != network:
        message = f"{what} is in the network {network}, not in {nodeset.network}"
        return error(nodeset.name, message, "remove network, or correct it")
    relied_on = nodeset.egress is Egress.PRIVATE_GOOGLE_ACCESS and not nodeset.enable_public_ip
    if relied_on and not found.private_ip_google_access:
        message = f"egress declares Private Google Access, which is off in {what}"
        return warning(nodeset.name, message, "turn it on, or set egress: nat if there is NAT")
    return None


def _account(nodeset: Nodeset, lookups: Lookups) -> Iterator[_Need]:
    """Yields the hosts' account, unless Google has made it, as it does a project's default one."""

    def flaw(account: Resource) -> Finding | None:
        return error(nodeset.name, f"{what} is disabled", "enable it") if account.disabled else None

    email = nodeset.service_account.email
    what, project = f"service account {email}", email.partition("@")[2].partition(".")[0]
    if email.endswith(f"@{project}{_ACCOUNT_DOMAIN}"):
        look_up = partial(lookups.service_account, project, email)
        fix = "create it, or correct service_account.email"
        role = "roles/iam.serviceAccountUser on it, and enable iam.googleapis.com"
        yield _Need(nodeset.name, what, look_up, fix, role, flaw)
