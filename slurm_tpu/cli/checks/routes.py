"""Does a boot reach outside the VPC by a route that the config does not promise?"""

import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from slurm_tpu.cli.checks.findings import Finding, warning
from slurm_tpu.config.model import Api, Config, Egress, NetworkStorage, Nodeset
from slurm_tpu.worker import storage
from slurm_tpu.worker.docker import GOOGLE_REGISTRY

Need = tuple[Egress | None, str]  # the route, or None inside the VPC, and what it is for

_DOCKER_HUB = "docker.io"
_PRIVATE_DOMAINS = (".internal", ".local")
# Cloud NAT turns Private Google Access on for the addresses that it serves.
_PROMISED_BY = {
    None: (),
    Egress.PRIVATE_GOOGLE_ACCESS: (Egress.PRIVATE_GOOGLE_ACCESS,),
    Egress.NAT: (Egress.PRIVATE_GOOGLE_ACCESS, Egress.NAT),
}
_NAMES = {Egress.PRIVATE_GOOGLE_ACCESS: "Private Google Access", Egress.NAT: "NAT"}


def check_routes(config: Config, nodeset: Nodeset) -> Iterator[Finding]:
    if nodeset.enable_public_ip:
        return
    needs = list(dict.fromkeys(_needs(config, nodeset)))
    for route in Egress:
        purposes = [purpose for needed, purpose in needs if needed is route]
        if purposes and route not in _PROMISED_BY[nodeset.egress]:
            yield warning(
                nodeset.name,
                f"its hosts have no public address, so a boot needs {_NAMES[route]} "
                f"to {' and to '.join(purposes)}",
                f"give the subnetwork {_NAMES[route]} and set egress: {route.value}, "
                "or set enable_public_ip: true",
            )


def _needs(config: Config, nodeset: Nodeset) -> Iterator[Need]:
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
        elif _needs_nfs_client(share):
            yield Egress.NAT, f"install nfs-common with apt for {share.local_mount}"


def _registry(image: str) -> str:
    """The registry's host, by Docker's rule for telling one from a folder on Docker Hub."""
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


def _needs_nfs_client(share: NetworkStorage) -> bool:
    return share.fs_type in storage.TYPES and storage.needs_client(
        share.fs_type, share.mount_options
    )
