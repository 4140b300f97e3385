"""Checks that Google's APIs can serve the config.

These checks only read, so only `check --live` proves the right to create a TPU.
"""

import os
from collections.abc import Iterator

from slurm_tpu.checks.finding import Finding, error, note, ok, warning
from slurm_tpu.cloud.backend import CloudError, NoCredentials
from slurm_tpu.cloud.compute import orders
from slurm_tpu.cloud.compute.api import ComputeApi, has_image, machine_types
from slurm_tpu.cloud.compute.backend import ComputeBackend
from slurm_tpu.cloud.tpu.backend import TpuCalls
from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Api, Config, Endpoints, Nodeset, Reservation
from slurm_tpu.config.resources import ANY_RESERVATION
from slurm_tpu.core.model import inventory, labels
from slurm_tpu.core.model.cloud import EVERY_ZONE, FaultKind, Ref
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.slurm.hostlist import fold

_ROLES = {Api.TPU: "roles/tpu.admin", Api.COMPUTE: "roles/compute.instanceAdmin.v1"}
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy")


def check_cloud(
    config: Config, backend: TpuCalls, compute: ComputeApi, site: Site | None
) -> Iterator[Finding]:
    """Checks that the Cloud TPU API can serve the nodesets that use it."""
    yield from _shell_proxy(config.endpoints)
    for project in config.projects_on(Api.TPU):
        subject = f"project {project}"
        try:
            tpus = backend.list_tpus(project, EVERY_ZONE).items
        except CloudError as failure:
            yield error(subject, f"cannot list TPUs: {failure}", _fix_for(failure, project))
            continue
        yield _queue_access(backend, project)
        if site:
            found = {tpu.ref: tpu.labels for tpu in tpus}
            yield from _taken_names(config, site, project, found)
        nodesets = [each for each in config.nodesets if each.project_id == project]
        for zone in dict.fromkeys(zone for each in nodesets for zone in each.zones_on(Api.TPU)):
            asking = [each for each in nodesets if zone in each.zones_on(Api.TPU)]
            yield from _tpu_offers(backend, project, zone, asking)
        for nodeset in nodesets:
            yield from _reservations(compute, nodeset, Api.TPU)


def check_compute(config: Config, api: ComputeApi, site: Site | None) -> Iterator[Finding]:
    """Checks that Compute Engine can serve the nodesets that use it."""
    for project in config.projects_on(Api.COMPUTE):
        subject, backend = f"project {project}", ComputeBackend(api)
        try:
            found = backend.list_slices(project, EVERY_ZONE).items
            backend.list_unused(project)
        except CloudError as failure:
            fix = _fix_for(failure, project, Api.COMPUTE)
            yield error(subject, f"cannot list TPUs on Compute Engine: {failure}", fix)
            continue
        yield ok(subject, "the credentials can list VMs, instance groups, templates and policies")
        if site:
            yield from _taken_names(
                config, site, project, {each.ref: each.labels for each in found}
            )
        for nodeset in config.nodesets:
            if nodeset.project_id == project and Api.COMPUTE in nodeset.apis:
                yield from (
                    _machine_type(api, nodeset, zone) for zone in nodeset.zones_on(Api.COMPUTE)
                )
                yield _boot_image(api, nodeset)
                yield from _reservations(api, nodeset, Api.COMPUTE)


def _shell_proxy(endpoints: Endpoints) -> Iterator[Finding]:
    """Warns of a proxy that only this shell sets, with which `check` passes and resume fails."""
    name = next(filter(os.environ.get, _PROXY_VARIABLES), None)
    if name and not (endpoints.proxy or endpoints.insecure):
        yield warning(
            "endpoints",
            f"this shell sets {name}, which slurmctld does not pass to its programs",
            "set endpoints.proxy if the controller needs a proxy to reach Google",
        )


def _queue_access(backend: TpuCalls, project: str) -> Finding:
    subject = f"project {project}"
    try:
        backend.list_queued(project, EVERY_ZONE)
    except CloudError as failure:
        return error(
            subject, f"cannot list queued resources: {failure}", _fix_for(failure, project)
        )
    return ok(subject, "the credentials can list TPUs and queued resources")


def _taken_names(
    config: Config, site: Site, project: str, found: dict[Ref, dict[str, str]]
) -> Iterator[Finding]:
    """Reports the TPUs, given with their labels, that are not ours and have a slice's name."""
    slices = all_slices(config)
    taken = [
        ref.name
        for ref, tpu_labels in found.items()
        if ref.name in slices
        and ref.location in inventory.locations_of(slices[ref.name].nodeset)
        and not labels.is_ours(ref.name, tpu_labels, config.cluster_name, site.owner)
    ]
    if taken:
        yield error(
            f"project {project}",
            f"TPUs that are not this cluster's have the names of its slices: {fold(taken)}",
            "delete them or change cluster_name; after renaming a controller, use slurm-tpu adopt",
        )


def _fix_for(failure: CloudError, project: str, api: Api = Api.TPU) -> str:
    if isinstance(failure, NoCredentials):
        return "attach a service account to the controller, or see docs/setup.md for other ways"
    if failure.fault.kind is FaultKind.PERMISSION:
        return (
            f"give the controller's account {_ROLES[api]} in {project}, "
            f"and enable {api.value}.googleapis.com there"
        )
    if failure.fault.kind in (FaultKind.INVALID, FaultKind.NOT_FOUND):
        return "check project_id and the zone"
    return "check the controller's network, `endpoints` and any `endpoints.proxy`, then try again"


def _tpu_offers(
    backend: TpuCalls, project: str, zone: str, nodesets: list[Nodeset]
) -> Iterator[Finding]:
    try:
        types = backend.accelerator_types(project, zone)
        runtimes = backend.runtime_versions(project, zone)
    except CloudError as failure:
        yield error(zone, f"cannot list what it offers: {failure}", _fix_for(failure, project))
        return
    for nodeset in nodesets:
        name, runtime = nodeset.accelerator.name, nodeset.runtime_version
        if name not in types:
            fix = f"slurm-tpu offers --zone {zone} lists what it offers"
            yield error(nodeset.name, f"{zone} does not offer {name}", fix)
        if runtime not in runtimes:
            fix = f"gcloud compute tpus tpu-vm versions list --zone {zone} shows the choices"
            yield error(nodeset.name, f"{zone} has no runtime {runtime}", fix)
        if name in types and runtime in runtimes:
            yield ok(nodeset.name, f"{zone} offers {name} and {runtime}")


def _reservations(compute: ComputeApi, nodeset: Nodeset, api: Api) -> Iterator[Finding]:
    for entry in nodeset.active_capacity:
        if entry.api is api and entry.reservation and entry.reservation.name != ANY_RESERVATION:
            yield from (_reservation(compute, nodeset, entry.reservation, z) for z in entry.zones)


def _reservation(compute: ComputeApi, nodeset: Nodeset, wanted: Reservation, zone: str) -> Finding:
    """Checks a reservation.

    No finding is an error, because a project may use a reservation that it cannot read.
    """
    what = f"reservation {wanted.name} in {wanted.project}, {zone}"
    try:
        found = compute.reservation(wanted.project, zone, wanted.name)
    except CloudError as failure:
        fix = "check its name and zone; reading it needs compute.reservations.get in that project"
        return warning(nodeset.name, f"cannot look up {what}: {failure}", fix)
    chips = nodeset.accelerator.chips
    if found.status != "READY":
        return warning(nodeset.name, f"{what} is {found.status}, not READY")
    if wanted.project != nodeset.project_id and not _may_be_shared(found.shared_with, nodeset):
        message = f"{what} does not list {nodeset.project_id} among its consumers"
        return warning(nodeset.name, message, "ask its owner to share it")
    if found.chips is None:
        return ok(nodeset.name, f"{what} is ready")
    if found.chips < chips:
        return warning(nodeset.name, f"{what} has {found.chips} chips, and a slice needs {chips}")
    free = found.chips - (found.chips_in_use or 0)
    level = ok if free >= chips else note
    return level(nodeset.name, f"{what} has {free} of {found.chips} chips free")


def _may_be_shared(consumers: tuple[str, ...], nodeset: Nodeset) -> bool:
    """Returns whether the nodeset's project may be a consumer, by its id or any number."""
    return any(each == nodeset.project_id or each.isdigit() for each in consumers)


def _machine_type(api: ComputeApi, nodeset: Nodeset, zone: str) -> Finding:
    wanted = accelerators.machine_type(nodeset.accelerator)
    try:
        offered = machine_types(api, nodeset.project_id, zone)
    except CloudError as failure:
        fix = _fix_for(failure, nodeset.project_id, Api.COMPUTE)
        return error(zone, f"cannot list its machine types: {failure}", fix)
    if wanted in offered:
        return ok(nodeset.name, f"{zone} offers {wanted}")
    fix = f"slurm-tpu offers --zone {zone} --api compute lists what it offers"
    return error(nodeset.name, f"{zone} does not offer {wanted}", fix)


def _boot_image(api: ComputeApi, nodeset: Nodeset) -> Finding:
    image = orders.boot_image(nodeset)
    try:
        exists = has_image(api, image)
    except CloudError as failure:
        message = f"cannot read the image {image}: {failure}"
        if failure.fault.kind is not FaultKind.PERMISSION:
            return warning(nodeset.name, message, "try again")
        fix = "give the controller's account roles/compute.imageUser in the image's project"
        return error(nodeset.name, message, fix)
    if exists:
        return ok(nodeset.name, f"its hosts boot from {image}")
    return error(nodeset.name, f"there is no image {image}", "set boot_image to one that exists")
