"""Resolves the keys of one nodeset that depend on each other or on the top of the file.

A placeholder replaces a value that was refused, so that the rest is still checked. No placeholder
is ever used, because the loader raises if anything was refused.
"""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config import accelerators, capacity, resources, slurm_options, storage
from slurm_tpu.config.model import (
    Accelerator,
    Api,
    Container,
    DataDisk,
    IdleJobs,
    KeepWarm,
    Mount,
    NetworkStorage,
    Nodeset,
    Probe,
    Service,
    ServiceAccount,
    Timeouts,
)
from slurm_tpu.config.shapes import Section
from slurm_tpu.worker.protocol import TPU

_TPU_DEVICES = r"/|/dev|/dev/accel.*|/dev/vfio.*"
_PROBES = ("http", "tcp", "command")
_TF_IMAGE = "gcr.io/schedmd-slurm-public/tpu:slurm-gcp-6-2-tf-{}"
_MAX_LABELS = 64 - 12  # Google's limit, less ours
_MAX_METADATA_BYTES = 256 * 1024  # half of Google's limit; the startup script needs the rest
_PLACEHOLDER = accelerators.unlisted("", hosts=1)


class Inherited(Struct, frozen=True):
    """What the top of the file gives every nodeset."""

    project_id: str | None  # None: not written
    timeouts: Timeouts
    controller: str
    shares: tuple[NetworkStorage, ...]


def resolve_nodeset(section: Section, top: Inherited) -> tuple[Nodeset, dict[Section, DataDisk]]:
    """Returns the nodeset, and its disks by the sections in which they were written."""
    project, zone = _project(section, top), section.get("zone", "")
    accelerator = _accelerator(section) or _PLACEHOLDER
    _check_counts(section, accelerator)
    timeouts = replace(top.timeouts, **section.section("timeouts").values)
    disks = storage.data_disks(section, project, zone)
    context = capacity.Context(
        project=project,
        zone=zone,
        has_disks=bool(disks),
        has_subnetwork=section.written("subnetwork"),
        resume_timeout=timeouts.resume_timeout,
        accelerator=accelerator,
        api=capacity.chosen_api(section, accelerator),
    )
    capacity_list = capacity.capacity_list(section, context)
    runs = [entry.max_run_duration for entry in capacity_list if entry.max_slices != 0]
    zones = [zone for entry in capacity_list for zone in entry.zones]
    services = _services(section)
    nodeset = section.build(
        Nodeset,
        name=section.get("nodeset_name", ""),
        project_id=project,
        zone=zone,
        accelerator=accelerator,
        capacity=capacity_list,
        data_disks=tuple(disks.values()),
        network_storage=_shares(section, top, disks),
        service_account=_service_account(section, project),
        node_conf=slurm_options.node_conf(section.section("node_conf")),
        partition_conf=slurm_options.partition_conf(
            section.section("partition_conf"), accelerator.hosts, min(filter(None, runs), default=0)
        ),
        container=_container(
            section.section("container"), has_tpu=not any(service.tpu for service in services)
        ),
        services=services,
        timeouts=timeouts,
        keep_warm=_keep_warm(section, accelerator),
        idle_jobs=section.section("idle_jobs").build(IdleJobs),
        preserve_tpu_set=section.written("preserve_tpu"),
        boot_image=section.resolve("boot_image", resources.image, project) or "",
        boot_disk_key=section.resolve("boot_disk_key", resources.kms_key, zones) or "",
        tags=tuple(dict.fromkeys(section.get("tags", ()))),
        **_software(section, accelerator, context.api),
        **_networking(section, project, zone),
    )
    _check_labels_and_metadata(section)
    capacity.check_nodeset(section, nodeset)
    _check_hosts_per_slice(section, nodeset)
    if nodeset.share_hosts and accelerator.name and (obstacle := _obstacle_to_sharing(nodeset)):
        section.refuse("share_hosts", obstacle, "remove one of the two")
    return nodeset, disks


def _project(section: Section, top: Inherited) -> str:
    if not section.written("project_id") and top.project_id is None:
        section.refuse("project_id", "is required", "set it here, or once at the top")
    return str(section.get("project_id", top.project_id or ""))


def _accelerator(section: Section) -> Accelerator | None:
    shape = section.section("accelerator_config")
    if not section.written("node_type") and not shape.places:
        fix = "set it to a type such as v6e-16"
        section.refuse("node_type", "node_type or accelerator_config is required", fix)
    by_name = section.resolve("node_type", _by_name, section.get("hosts_per_slice"))
    by_shape = _by_shape(shape)
    if by_name and by_shape and by_name.name != by_shape.name:
        cause = f"describes a {by_shape.name}, but node_type is {by_name.name}"
        section.refuse("accelerator_config", cause, "keep one")
        return None
    same_layout = by_name and by_shape and by_name.topology == by_shape.topology
    found = by_name if same_layout else by_shape or by_name
    if found is None or section.get("hosts_per_slice", found.hosts) == found.hosts:
        return found
    split = accelerators.on_pod_hosts(found)
    return split if split.hosts == section.get("hosts_per_slice") else found


def _by_name(text: str, hosts: int | None) -> Accelerator:
    name = accelerators.type_name(text)
    found = accelerators.find(name) or (accelerators.unlisted(name, hosts) if hosts else None)
    if found is None:
        raise accelerators.unknown_type(name)
    return found


def _by_shape(shape: Section) -> Accelerator | None:
    for key, other in (("version", "topology"), ("topology", "version")):
        if shape.written(other) and not shape.written(key):
            shape.refuse(key, f"is required beside {other}", "set both, or use node_type alone")
    version = shape.get("version")
    if version is None:
        return None
    return shape.resolve("topology", lambda text: accelerators.from_topology(version, text))


def _check_hosts_per_slice(section: Section, nodeset: Nodeset) -> None:
    """Refuses a host count that one of the capacity list's APIs does not offer for the type."""
    accelerator = nodeset.accelerator
    usual = accelerators.find(accelerator.name) if Api.TPU in nodeset.apis else None
    hosts = (usual or accelerator).hosts
    if accelerator.name and section.get("hosts_per_slice", hosts) != hosts:
        split = hosts != accelerator.hosts and Api.COMPUTE in accelerators.apis_serving(accelerator)
        fix = "remove it, or use only api: compute" if split else "remove it"
        section.refuse("hosts_per_slice", f"a {accelerator.name} has {hosts}", fix)


def _obstacle_to_sharing(nodeset: Nodeset) -> str:
    """Returns why jobs could not each have one chip of the nodeset's hosts, if they could not."""
    accelerator = nodeset.accelerator
    own_gres = (item.partition(":")[0] for item in nodeset.node_conf.get("Gres", "").split(","))
    fixed = [key for key in ("OverSubscribe", "ExclusiveUser") if key in nodeset.partition_conf]
    if accelerator.hosts > 1 or accelerator.chips == 1:
        return f"needs a type with one host and several chips, and {accelerator.name} is not one"
    if accelerator.generation not in accelerators.GENERATIONS:
        return f"needs a type whose chips this release knows, and {accelerator.name} is not one"
    if service := nodeset.tpu_service:
        return f"has no chips to give out, as the service {service.name} has them all"
    if TPU in own_gres:
        return "must count the chips itself, and node_conf.Gres counts them too"
    return f"sets {fixed[0]} itself, and partition_conf sets it too" if fixed else ""


def _check_counts(section: Section, accelerator: Accelerator) -> None:
    hosts = accelerator.hosts
    for key in ("node_count_static", "node_count_dynamic_max"):
        count = section.get(key, 0)
        if count % hosts:
            below = count - count % hosts
            cause = (
                f"{count} is not a multiple of {hosts}: it counts hosts, "
                f"and a {accelerator.name} slice has {hosts}"
            )
            section.refuse(key, cause, f"the nearest valid counts are {below} and {below + hosts}")


def _keep_warm(section: Section, accelerator: Accelerator) -> KeepWarm:
    warm = section.section("keep_warm")
    slices, dynamic = warm.get("slices", 0), section.get("node_count_dynamic_max", 0)
    if accelerator.name and slices * accelerator.hosts > dynamic:
        most = dynamic // accelerator.hosts
        cause = f"{slices} is more than the {most} of node_count_dynamic_max"
        warm.refuse("slices", cause, "lower it; static slices are always up, and do not count")
    spans = {span for spans in warm.get("during", ()) for span in spans}
    return KeepWarm(slices=slices, during=tuple(sorted(spans)))


def _software(section: Section, accelerator: Accelerator, api: Api) -> dict[str, Any]:
    tf_version = section.get("tf_version", "")
    generation = accelerators.GENERATIONS.get(accelerator.generation)
    if not section.written("tf_version"):
        if not section.written("docker_image"):
            fix = "name an image that has slurmd and munged"
            unless = " when there is no tf_version" if api is Api.TPU else ""
            section.refuse("docker_image", f"is required{unless}", fix)
        if accelerator.name and not generation and not section.written("runtime_version"):
            fix = "gcloud compute tpus tpu-vm versions list shows them"
            section.refuse("runtime_version", f"has no default for {accelerator.name}", fix)
    usual_runtime = generation.runtime if generation else ""
    runtime = f"tpu-vm-tf-{tf_version}" if tf_version else usual_runtime
    return {
        "runtime_version": section.get("runtime_version", runtime),
        "docker_image": section.get("docker_image", _TF_IMAGE.format(tf_version)),
    }


def _networking(section: Section, project: str, zone: str) -> dict[str, Any]:
    subnetwork = section.resolve("subnetwork", resources.subnetwork, project, zone) or ""
    # Under Shared VPC, the network and its subnetwork are both in the host project.
    host = subnetwork.split("/")[1] if subnetwork else project
    network = section.resolve("network", resources.network, host) or ""
    if network and subnetwork and network.split("/")[1] != host:
        if "projects/" in section.get("subnetwork"):
            cause = f"is in project {network.split('/')[1]}, but the subnetwork is in {host}"
            section.refuse("network", cause, "name the subnetwork's own network")
        subnetwork = resources.subnetwork(section.get("subnetwork"), network.split("/")[1], zone)
    public, private = section.get("enable_public_ip"), section.get("disable_public_ips")
    if public is not None and public == private:
        section.refuse("disable_public_ips", "contradicts enable_public_ip", "keep one")
    has_public_ip = bool(public) or private is False
    return {"network": network, "subnetwork": subnetwork, "enable_public_ip": has_public_ip}


def _service_account(section: Section, project: str) -> ServiceAccount:
    account = section.section("service_account")
    for key in ("email", "scopes"):
        nested, flat = account.get(key), section.get(f"service_account_{key}")
        if nested and flat and nested != flat:
            cause = f"contradicts service_account.{key}"
            section.refuse(f"service_account_{key}", cause, "keep one")
    unnamed = resources.worker_account(project)
    email = account.get("email") or section.get("service_account_email", unnamed)
    return ServiceAccount(
        email="" if email == "default" else email,
        scopes=account.get("scopes") or section.get("service_account_scopes", ()),
    )


def _check_labels_and_metadata(section: Section) -> None:
    labels, metadata = section.section("labels").values, section.section("metadata").values
    if len(labels) > _MAX_LABELS:
        cause = f"{len(labels)} labels leave no room for slurm-tpu's own"
        section.refuse("labels", cause, f"the limit is {_MAX_LABELS}")
    if sum(len(f"{key}{text}".encode()) for key, text in metadata.items()) > _MAX_METADATA_BYTES:
        section.refuse("metadata", "is over the limit of 256 KiB", "put large files in the image")


def _shares(
    section: Section, top: Inherited, disks: dict[Section, DataDisk]
) -> tuple[NetworkStorage, ...]:
    """Returns the top level's shares and the nodeset's. At one mount point, the nodeset's wins."""
    own = storage.shares(section, top.controller)
    storage.refuse_collisions(own, disks)
    by_point = {share.local_mount: share for share in (*top.shares, *own.values())}
    for written, disk in disks.items():
        if disk.mount and any(share.local_mount == disk.mount for share in top.shares):
            cause = f"{disk.mount} is already taken by network_storage"
            written.refuse("mount", cause, "choose another folder")
    return tuple(by_point.values())


def _container(section: Section, *, has_tpu: bool) -> Container:
    written = section.section("ulimits").values
    ulimits = {name: limit.replace("unlimited", "-1") for name, limit in written.items()}
    return section.build(Container, ulimits=ulimits, mounts=_mounts(section, has_tpu=has_tpu))


def _services(nodeset: Section) -> tuple[Service, ...]:
    found: list[Service] = []
    for section in nodeset.get("services", ()):
        service = section.build(
            Service,
            name=section.get("name", ""),
            image=section.get("image", ""),
            mounts=_mounts(section, has_tpu=section.get("tpu", False)),
            readiness=_probe(section.section("readiness")),
        )
        owner = next((other for other in found if other.tpu), None)
        if service.name and any(other.name == service.name for other in found):
            section.refuse("name", f"two services are named {service.name}", "rename one")
        if service.tpu and owner:
            cause = (
                f"services {owner.name} and {service.name} both ask for the TPU, "
                "which serves one process at a time"
            )
            section.refuse("tpu", cause, "keep tpu: true on one")
        found.append(service)
    return tuple(found)


def _probe(section: Section) -> Probe | None:
    if not section.places:
        return None
    kinds = [kind for kind in _PROBES if section.written(kind) and section.get(kind) != ()]
    if len(kinds) != 1:
        section.place.refuse("needs exactly one of http, tcp and command")
    return section.build(Probe)


def _mounts(parent: Section, *, has_tpu: bool) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for section in parent.get("mounts", ()):
        source = section.get("source")
        if source is None:
            continue
        target = section.get("target", source)
        if not has_tpu and re.fullmatch(_TPU_DEVICES, source):
            cause = f"{source} holds the TPU devices, which belong to another container"
            section.refuse("source", cause, "mount something narrower")
        if target == "/" or target in mounts:
            section.refuse("target", f"{target} is already taken", "choose another folder")
        mounts[target] = section.build(Mount, target=target)
    return tuple(mounts.values())
