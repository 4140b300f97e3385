"""Will the TPU API serve this config? Only reads, so the right to create is for `--live`."""

import os
from collections.abc import Generator, Iterator

from slurm_tpu.cli.checks.findings import Finding, error, note, ok, warning
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.tpu.calls import Tpu, TpuCalls
from slurm_tpu.config.model import Api, Config, Endpoints, Nodeset, Reservation
from slurm_tpu.config.resources import ANY_RESERVATION
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import EVERY_ZONE, FaultKind
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.slurm.hostlist import fold

_ROLES = {Api.TPU: "roles/tpu.admin", Api.COMPUTE: "roles/compute.instanceAdmin.v1"}
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy")


def check_cloud(config: Config, backend: TpuCalls, site: Site | None) -> Iterator[Finding]:
    yield from _shell_proxy(config.endpoints)
    for project in config.projects_on(Api.TPU):
        reachable = yield from _access(config, backend, project, site)
        nodesets = [each for each in config.nodesets if each.project_id == project and reachable]
        for zone in dict.fromkeys(zone for each in nodesets for zone in each.zones_on(Api.TPU)):
            asking = [each for each in nodesets if zone in each.zones_on(Api.TPU)]
            yield from _zone(backend, project, zone, asking)
        for nodeset in nodesets:
            yield from check_reservations(backend, nodeset, Api.TPU)


def _shell_proxy(endpoints: Endpoints) -> Iterator[Finding]:
    """Warn of a proxy that only the shell names: this check could pass while every resume fails."""
    name = next(filter(os.environ.get, _PROXY_VARIABLES), None)
    if name and not (endpoints.proxy or endpoints.insecure):
        yield warning(
            "endpoints",
            f"this shell sets {name}, which slurmctld does not pass to its programs",
            "set endpoints.proxy if the controller needs a proxy to reach Google",
        )


def _access(
    config: Config, backend: TpuCalls, project: str, site: Site | None
) -> Generator[Finding, None, bool]:
    """Check access to the project. Returns whether its TPUs could be listed."""
    subject = f"project {project}"
    try:
        tpus = backend.list_tpus(project, EVERY_ZONE).items
    except CloudError as failure:
        yield error(subject, f"cannot list TPUs: {failure}", advice(failure, project))
        return False
    try:
        backend.list_queued(project, EVERY_ZONE)
    except CloudError as failure:
        yield error(subject, f"cannot list queued resources: {failure}", advice(failure, project))
    else:
        yield ok(subject, "the credentials can list TPUs and queued resources")
    if site and (taken := _foreign_names(config, tpus, site)):
        yield error(
            subject,
            f"TPUs that are not this cluster's have the names of its slices: {fold(taken)}",
            "delete them or change cluster_name; after renaming a controller, use slurm-tpu adopt",
        )
    return True


def advice(failure: CloudError, project: str, api: Api = Api.TPU) -> str:
    if "no Google credentials" in failure.fault.message:
        return "attach a service account to the controller, or see docs/setup.md for other ways"
    if failure.fault.kind is FaultKind.PERMISSION:
        return (
            f"give the controller's account {_ROLES[api]} in {project}, "
            f"and enable {api.value}.googleapis.com there"
        )
    if failure.fault.kind in (FaultKind.INVALID, FaultKind.NOT_FOUND):
        return "check project_id and the zone"
    return "check the controller's network, `endpoints` and any `endpoints.proxy`, then try again"


def _foreign_names(config: Config, tpus: tuple[Tpu, ...], site: Site) -> list[str]:
    slices = all_slices(config)
    return [
        tpu.ref.name
        for tpu in tpus
        if (slice_ := slices.get(tpu.ref.name))
        and tpu.ref.project == slice_.nodeset.project_id
        and tpu.ref.zone in slice_.nodeset.zones_on(Api.TPU)
        and not labels.is_ours(tpu.ref.name, tpu.labels, config.cluster_name, site.owner)
    ]


def _zone(backend: TpuCalls, project: str, zone: str, nodesets: list[Nodeset]) -> Iterator[Finding]:
    try:
        types = backend.accelerator_types(project, zone)
        runtimes = backend.runtime_versions(project, zone)
    except CloudError as failure:
        yield error(zone, f"cannot list what it offers: {failure}", advice(failure, project))
        return
    for nodeset in nodesets:
        name, runtime = nodeset.accelerator.name, nodeset.runtime_version
        if name not in types:
            fix = f"slurm-tpu offers --zone {zone} lists what it does"
            yield error(nodeset.name, f"{zone} does not offer {name}", fix)
        if runtime not in runtimes:
            fix = f"gcloud compute tpus tpu-vm versions list --zone {zone} shows the choices"
            yield error(nodeset.name, f"{zone} has no runtime {runtime}", fix)
        if name in types and runtime in runtimes:
            yield ok(nodeset.name, f"{zone} offers {name} and {runtime}")


def check_reservations(backend: TpuCalls, nodeset: Nodeset, api: Api) -> Iterator[Finding]:
    for entry in (entry for entry in nodeset.capacity if entry.api is api):
        if (
            entry.reservation
            and entry.reservation.name != ANY_RESERVATION
            and entry.max_slices != 0
        ):
            yield from (_reservation(backend, nodeset, entry.reservation, z) for z in entry.zones)


def _reservation(backend: TpuCalls, nodeset: Nodeset, wanted: Reservation, zone: str) -> Finding:
    """Check a reservation. Never an error: a consumer may use one that it may not read."""
    what = f"reservation {wanted.name} in {wanted.project}, {zone}"
    try:
        found = backend.reservation(wanted.project, zone, wanted.name)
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
    """Whether the nodeset's project may be a consumer. A project number could be any project."""
    return any(each == nodeset.project_id or each.isdigit() for each in consumers)
