"""Will Compute Engine serve the nodesets that ask it? Only reads, as for the TPU API."""

from collections.abc import Iterator

from slurm_tpu.cli.checks.cloud import advice, check_reservations
from slurm_tpu.cli.checks.findings import Finding, error, ok
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute import orders
from slurm_tpu.cloud.compute.api import ComputeApi, has_image, machine_types
from slurm_tpu.cloud.compute.backend import ComputeBackend
from slurm_tpu.cloud.tpu.calls import TpuCalls
from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.model import inventory, labels
from slurm_tpu.core.model.cloud import EVERY_ZONE, CloudSlice
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.slurm.hostlist import fold


def check_compute(
    config: Config, api: ComputeApi, reservations: TpuCalls, site: Site | None
) -> Iterator[Finding]:
    for project in config.projects_on(Api.COMPUTE):
        subject, backend = f"project {project}", ComputeBackend(api)
        try:
            found = backend.list_slices(project, EVERY_ZONE).items
            backend.list_unused(project)
        except CloudError as failure:
            fix = advice(failure, project, Api.COMPUTE)
            yield error(subject, f"cannot list TPUs on Compute Engine: {failure}", fix)
            continue
        yield ok(subject, "the credentials can list VMs, instance groups, templates and policies")
        if site and (taken := _foreign_names(config, found, site)):
            yield error(
                subject,
                f"TPUs that are not this cluster's have the names of its slices: {fold(taken)}",
                "delete them or change cluster_name; after renaming a controller, use "
                "slurm-tpu adopt",
            )
        for nodeset in config.nodesets:
            if nodeset.project_id == project and Api.COMPUTE in nodeset.apis:
                yield from (_zone(api, nodeset, zone) for zone in nodeset.zones_on(Api.COMPUTE))
                yield _image(api, nodeset)
                yield from check_reservations(reservations, nodeset, Api.COMPUTE)


def _foreign_names(config: Config, found: tuple[CloudSlice, ...], site: Site) -> list[str]:
    slices = all_slices(config)
    return [
        each.ref.name
        for each in found
        if (slice_ := slices.get(each.ref.name))
        and each.ref.location in inventory.locations_of(slice_.nodeset)
        and not labels.has_our_mark(each.labels, config.cluster_name, site.owner)
    ]


def _zone(api: ComputeApi, nodeset: Nodeset, zone: str) -> Finding:
    wanted = accelerators.machine_type(nodeset.accelerator)
    try:
        offered = machine_types(api, nodeset.project_id, zone)
    except CloudError as failure:
        fix = advice(failure, nodeset.project_id, Api.COMPUTE)
        return error(zone, f"cannot list its machine types: {failure}", fix)
    if wanted in offered:
        return ok(nodeset.name, f"{zone} offers {wanted}")
    fix = f"slurm-tpu offers --zone {zone} --api compute lists what it does"
    return error(nodeset.name, f"{zone} does not offer {wanted}", fix)


def _image(api: ComputeApi, nodeset: Nodeset) -> Finding:
    image = orders.boot_image(nodeset)
    try:
        exists = has_image(api, image)
    except CloudError as failure:
        fix = "give the controller's account roles/compute.imageUser in the image's project"
        return error(nodeset.name, f"cannot read the image {image}: {failure}", fix)
    if exists:
        return ok(nodeset.name, f"its hosts boot from {image}")
    return error(nodeset.name, f"there is no image {image}", "set boot_image to one that exists")
