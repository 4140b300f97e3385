"""Writes the script of gcloud commands that prepares Google Cloud for one config.

The script calls the functions of cloud_functions.sh. Every value in it is quoted.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import resources as package
from pathlib import Path

from slurm_tpu import share
from slurm_tpu.checks.config import route_needs
from slurm_tpu.checks.worker_needs import image_packages
from slurm_tpu.config.model import THE_CONTROLLER, Api, Config, Egress, Nodeset
from slurm_tpu.config.resources import region_of
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.identity import Controllers, controller_addresses
from slurm_tpu.slurm.render.guard import is_writable
from slurm_tpu.slurm.site_conf import SiteConf
from slurm_tpu.worker.link import PORT as AGENT_PORT
from slurm_tpu.worker.storage import NFS_TYPES
from slurm_tpu.worker.system import resolve

_HEAD = """\
#!/bin/bash
# Prepares Google Cloud for the slurm-tpu cluster {cluster}. Read it, then run it where gcloud and
# docker are, as someone who may grant roles. Running it again is harmless. Its variables are:
#   CONTROLLER_ACCOUNT  the controllers' service account; by default that of the VM {primary}
#   CONTROLLERS         their addresses as TPU hosts see them, joined by commas
#   LOGIN_NODES         the addresses or ranges of any other machines on which users run srun
#   BASE_IMAGE          the image with your own software, to which the Dockerfile adds Slurm
#   PACKAGES            packages to add to the image; by default those that slurm.conf needs
#   DOCKERFILE          a copy of `slurm-tpu print dockerfile`, if this is not the controller"""
_CONTROLLER_ROLES = {Api.TPU: "tpu.admin", Api.COMPUTE: "compute.instanceAdmin.v1"}
_LOCAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")
_NFS_PORT = "2049"
_UNCONDITIONAL = "--condition=None"  # without it, gcloud refuses a policy that has conditions
_PROJECT = r"(?P<project>(?:[^/]+\.[^/]+/)?[^/]+)"  # a domain-scoped one is DOMAIN/NAME here
_ARTIFACT_REGISTRY = re.compile(
    rf"(?P<host>(?P<location>[a-z0-9-]+)-docker\.pkg\.dev)/{_PROJECT}/(?P<name>[^/]*).*"
)
_GCR = re.compile(rf"(?P<host>(?P<name>(?:(?P<location>[a-z]+)\.)?gcr\.io))/{_PROJECT}/.*")
_GCR_LOCATIONS = {None: "us", "eu": "europe"}
_OWN_ACCOUNT = re.compile(r"[^@]+@(?P<name>[^.]+)(?:\.(?P<domain>.+))?\.iam\.gserviceaccount\.com")


class _Shell(str):
    """Text for the shell to expand, which therefore holds no value that is not quoted."""


_CONTROLLER = _Shell('"$CONTROLLER_ACCOUNT"')


@dataclass(frozen=True)
class SlurmFacts:
    conf: SiteConf
    release: str  # such as 24.11.5
    addresses: tuple[str, ...]  # of the controllers; empty unless all are known
    local_ports: str  # from which the kernel gives srun its ports, unless SrunPortRange is set


@dataclass(frozen=True)
class _Repository:
    host: str
    project: str
    location: str
    name: str  # empty for all of the project's


@dataclass(frozen=True)
class _Machines:
    """One end of a firewall rule."""

    variable: str  # of the script, which holds their addresses
    tags: str = ""


def read_facts(config: Config, conf: SiteConf) -> SlurmFacts:
    release = SlurmClient(config.slurm.bin_dir, conf.path).run("scontrol", "--version").split()[-1]
    addresses = tuple(dict.fromkeys(map(resolve, _controller_hosts(config, conf))))
    local_ports = "-".join(_LOCAL_PORTS.read_text().split())
    return SlurmFacts(conf, release, addresses if all(addresses) else (), local_ports)


def cloud_script(config: Config, slurm: SlurmFacts) -> str:
    primary = next(iter(Controllers(slurm.conf).names), "").partition(".")[0]
    sections = {
        "APIs": _apis(config),
        "Settings": _settings(config, slurm, primary),
        "The hosts' accounts, as which every job can act": _accounts(config),
        "Roles": _roles(config),
        "The firewall": _firewall(config, slurm),
        "Routes out of the VPC": _routes(config),
        "Images": _images(config, slurm.release),
    }
    functions = package.files(__package__).joinpath("cloud_functions.sh").read_text("utf-8")
    head = _HEAD.format(cluster=config.cluster_name, primary=primary)
    parts = [head, functions.partition("\n")[2].rstrip()]
    for title, lines in sections.items():
        if unique := list(dict.fromkeys(lines)):  # nodesets share much
            parts.append("\n".join([f"# {title}", *unique]))
    return "\n\n".join([*parts, "finish\n"])


def _apis(config: Config) -> Iterator[str]:
    wanted = [(project, api) for project in config.projects for api in ("compute", "iam")]
    wanted += [(project, "tpu") for project in config.projects_on(Api.TPU)]
    for nodeset in config.nodesets:
        own = (each for each in _repositories(nodeset) if each.project in config.projects)
        wanted += [(each.project, "artifactregistry") for each in own]
        if config.auth.key_secret:
            wanted.append((nodeset.project_id, "secretmanager"))
    for project in config.projects:
        names = dict.fromkeys(f"{api}.googleapis.com" for each, api in wanted if each == project)
        yield _call("attempt", "gcloud", "services", "enable", *names, f"--project={project}")


def _settings(config: Config, slurm: SlurmFacts, primary: str) -> Iterator[str]:
    lookup = _call("account_of_vm", config.projects[0], primary) if config.projects else ""
    yield f"CONTROLLER_ACCOUNT=${{CONTROLLER_ACCOUNT:-$({lookup})}}"
    yield f"CONTROLLERS=${{CONTROLLERS:-{shlex.quote(','.join(slurm.addresses))}}}"
    yield f"DOCKERFILE=${{DOCKERFILE:-{shlex.quote(str(share.DOCKERFILE))}}}"
    yield f"PACKAGES=${{PACKAGES:-{shlex.quote(' '.join(image_packages(slurm.conf)))}}}"
    yield ': "${CONTROLLER_ACCOUNT:?set it, as no VM has the name of the controller}"'
    yield ': "${CONTROLLERS:?set it, as the controller cannot tell their addresses}"'


def _accounts(config: Config) -> Iterator[str]:
    for nodeset in config.nodesets:
        email = nodeset.service_account.email
        if (project := _project_of_account(email)) in config.projects:
            yield _call("make_account", project, email)


def _roles(config: Config) -> Iterator[str]:
    for api, role in _CONTROLLER_ROLES.items():
        for project in config.projects_on(api):
            yield _on_project(_CONTROLLER, role, project)
            yield _on_project(_CONTROLLER, "compute.viewer", project)
    for nodeset in config.nodesets:
        worker, email = _worker(nodeset), nodeset.service_account.email
        home = f"--project={_project_of_account(email) or nodeset.project_id}"
        yield _grant(
            _CONTROLLER,
            "iam.serviceAccountUser",
            "iam service-accounts",
            worker,
            home,
            _UNCONDITIONAL,
        )
        yield from _data_roles(config, nodeset)
        yield from _roles_in_other_projects(nodeset)


def _data_roles(config: Config, nodeset: Nodeset) -> Iterator[str]:
    """Yields the grants on buckets, the key's secret and the boot disks' key."""
    worker = _worker(nodeset)
    for bucket in (each for each in nodeset.network_storage if each.is_bucket):
        role = "storage.objectUser" if is_writable(bucket.mount_options) else "storage.objectViewer"
        url = f"gs://{bucket.remote_mount.removeprefix('gs://')}"
        yield _grant(worker, role, "storage buckets", url, _UNCONDITIONAL)
    if secret := config.auth.key_secret.partition("/versions/")[0]:
        yield _grant(worker, "secretmanager.secretAccessor", "secrets", secret, _UNCONDITIONAL)
        yield _grant(_CONTROLLER, "secretmanager.viewer", "secrets", secret, _UNCONDITIONAL)
    if key := nodeset.boot_disk_key:
        agent = _agent("service-{}@compute-system.iam", nodeset)
        yield _grant(agent, "cloudkms.cryptoKeyEncrypterDecrypter", "kms keys", key, _UNCONDITIONAL)
    if nodeset.tf_version and nodeset.accelerator.hosts > 1:
        yield "# TensorFlow on several hosts needs this. It lets jobs read every TPU's metadata."
        yield _on_project(worker, "tpu.viewer", nodeset.project_id)


def _roles_in_other_projects(nodeset: Nodeset) -> Iterator[str]:
    """Yields the grants on a Shared VPC, a boot image and reservations."""
    own = nodeset.project_id
    # An instance group makes its VMs as the second account.
    makers = (
        [_CONTROLLER, _agent("{}@cloudservices", nodeset)] if Api.COMPUTE in nodeset.apis else []
    )
    for host, region, name in (each for each in _subnets(nodeset) if each[0] != own):
        yield _on_project(_CONTROLLER, "compute.networkViewer", host)
        if Api.TPU in nodeset.apis:
            yield _on_project(_agent("service-{}@gcp-sa-tpu.iam", nodeset), "tpu.xpnAgent", host)
        place = f"--project={host}", f"--region={region}"
        for account in makers:
            yield _grant(account, "compute.networkUser", "compute networks subnets", name, *place)
    if nodeset.boot_image and (owner := nodeset.boot_image.split("/")[1]) != own:
        yield "# If the boot image is not public, its owner must run these:"
        yield from (f"# {_on_project(each, 'compute.imageUser', owner)}" for each in makers)
    for entry in nodeset.active_capacity:
        if entry.reservation and entry.reservation.project != own:
            yield "# To let `check` read a shared reservation, its owner may run this:"
            yield f"# {_on_project(_CONTROLLER, 'compute.viewer', entry.reservation.project)}"


def _firewall(config: Config, slurm: SlurmFacts) -> Iterator[str]:
    """Yields the rules. Hosts are known by their tags if all have one, or else by subnetwork."""
    if not config.nodesets:
        return
    for nodeset in config.nodesets:
        yield from (_call("use_subnet", *subnet) for subnet in _subnets(nodeset))
    tagged = all(nodeset.tags for nodeset in config.nodesets)
    tags = ",".join(dict.fromkeys(each.tags[0] for each in config.nodesets)) if tagged else ""
    hosts, controllers = _Machines("host_ranges", tags), _Machines("CONTROLLERS")
    conf = slurm.conf
    slurmd, srun = conf.get("SlurmdPort") or "6818", conf.get("SrunPortRange") or slurm.local_ports
    served = [conf.get("SlurmctldPort") or "6817", srun]
    served += [_NFS_PORT] if _mounts_the_controller(config, conf) else []
    if not conf.get("SrunPortRange"):
        yield "# srun may listen on any local port. Set SrunPortRange in slurm.conf to open fewer."
    allow = partial(_allow, config.cluster_name)
    yield allow("hosts-hosts", hosts, hosts, "1-65535")
    yield allow("hosts-controllers", hosts, controllers, *served)
    yield allow("controllers-hosts", controllers, hosts, slurmd, str(AGENT_PORT))
    # These are rules of their own, so that a later run without the variable leaves them.
    logins = _Machines("LOGIN_NODES")
    yield "if [[ -n ${LOGIN_NODES-} ]]; then"
    yield f"    {allow('hosts-logins', hosts, logins, srun)}"
    yield f"    {allow('logins-hosts', logins, hosts, slurmd)}"
    if config.report_port:
        yield f"    {allow('logins-controllers', logins, controllers, str(config.report_port))}"
    yield "fi"


def _allow(cluster: str, name: str, source: _Machines, target: _Machines, *ports: str) -> str:
    """Returns a rule. A source matches by its range or its tag, and a target only by both."""
    return _call(
        *("allow", f"slurm-tpu-{cluster}-{name}", ",".join(f"tcp:{port}" for port in ports)),
        _Shell("--source-ranges=" if source.tags else f'--source-ranges="${source.variable}"'),
        f"--source-tags={source.tags}",
        _Shell(f'--destination-ranges="${target.variable}"'),
        f"--target-tags={target.tags}",
    )


def _routes(config: Config) -> Iterator[str]:
    for nodeset in (each for each in config.nodesets if not each.enable_public_ip):
        routes = {nodeset.egress, *(route for route, _ in route_needs(config, nodeset))}
        for subnet in _subnets(nodeset):
            if Egress.PRIVATE_GOOGLE_ACCESS in routes:
                yield _call("private_google_access", *subnet)
            if Egress.NAT in routes:
                yield _call("nat", *subnet)


def _images(config: Config, release: str) -> Iterator[str]:
    for nodeset in config.nodesets:
        for repository in _repositories(nodeset):
            grants = [_on_repository(each, repository) for each in (_worker(nodeset), _CONTROLLER)]
            if repository.project not in config.projects:
                yield f"# If the images of {repository.project} are not public, its owner must run:"
                yield from (f"# {grant}" for grant in grants)
                continue
            if repository.name:
                yield _call(
                    "make_repository", repository.project, repository.location, repository.name
                )
            yield from grants
    arguments = (
        f"--build-arg=SLURM_VERSION={release}",
        "--build-arg=BASE_IMAGE",
        _Shell('--build-arg=PACKAGES="$PACKAGES"'),
    )
    for image in (nodeset.docker_image for nodeset in config.nodesets):
        found = _repository(image)
        if "@" in image or (found and found.project not in config.projects):
            continue  # it exists, and someone else has built it
        if found:
            yield _call("attempt", "gcloud", "auth", "configure-docker", found.host)
        yield _call("build_image", image, *arguments)


def _controller_hosts(config: Config, conf: SiteConf) -> list[str]:
    written = (each.rpartition(":")[0].strip("[]") for each in config.slurm.controller)
    return [*written, *controller_addresses(conf)]


def _mounts_the_controller(config: Config, conf: SiteConf) -> bool:
    names = {THE_CONTROLLER, *_controller_hosts(config, conf), *Controllers(conf).names}
    shares = (each for nodeset in config.nodesets for each in nodeset.network_storage)
    return any(each.fs_type in NFS_TYPES and each.server_ip in names for each in shares)


def _subnets(nodeset: Nodeset) -> list[tuple[str, str, str]]:
    """Returns the project, region and name of each subnetwork that the nodeset's hosts may join.

    With none named, Google takes the one that has the network's name.
    """
    path = (nodeset.subnetwork or nodeset.network).split("/")
    project, name = (path[1], path[-1]) if path[1:] else (nodeset.project_id, "default")
    return [(project, region, name) for region in dict.fromkeys(map(region_of, nodeset.zones))]


def _repositories(nodeset: Nodeset) -> list[_Repository]:
    services = (service.image for service in nodeset.services)
    return list(
        filter(None, map(_repository, (nodeset.docker_image, *services, *nodeset.job_images)))
    )


def _repository(image: str) -> _Repository | None:
    """Returns the repository in Artifact Registry that holds an image, if one does."""
    found = _ARTIFACT_REGISTRY.fullmatch(image) or _GCR.fullmatch(image)
    if not found:
        return None
    location = _GCR_LOCATIONS.get(found["location"], found["location"])
    return _Repository(found["host"], found["project"].replace("/", ":"), location, found["name"])


def _project_of_account(email: str) -> str:
    found = _OWN_ACCOUNT.fullmatch(email)
    return ":".join(filter(None, found.group("domain", "name"))) if found else ""


def _worker(nodeset: Nodeset) -> str:
    return nodeset.service_account.email or _agent("{}-compute@developer", nodeset)


def _agent(pattern: str, nodeset: Nodeset) -> _Shell:
    """Returns the email of one of Google's own accounts, which holds the project's number."""
    number = f"$({_call('project_number', nodeset.project_id)})"
    return _Shell(f'"{pattern.format(number)}.gserviceaccount.com"')


def _on_project(account: str, role: str, project: str) -> str:
    return _grant(account, role, "projects", project, _UNCONDITIONAL)


def _on_repository(account: str, repository: _Repository) -> str:
    role = "artifactregistry.reader"
    if not repository.name:
        return _on_project(account, role, repository.project)
    place = f"--project={repository.project}", f"--location={repository.location}"
    return _grant(account, role, "artifacts repositories", repository.name, *place, _UNCONDITIONAL)


def _grant(account: str, role: str, group: str, *resource: str) -> str:
    return _call("grant", account, role, group, *resource)


def _call(*words: str) -> str:
    return " ".join(word if isinstance(word, _Shell) else shlex.quote(word) for word in words)
