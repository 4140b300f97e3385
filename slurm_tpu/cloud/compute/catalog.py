"""What Compute Engine offers."""

from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.cloud.compute.resources import Named
from slurm_tpu.config import accelerators


def machine_types(api: ComputeApi, project: str, zone: str) -> frozenset[str]:
    """The zone's machine types that have a TPU of a kind that we know."""
    hosts = (host for generation in accelerators.GENERATIONS.values() for host in generation.hosts)
    known = "|".join(host.machine_type for host in hosts if host.machine_type)
    listed = api.list(project, zone, "machineTypes", Named, f'name eq "{known}"')
    return frozenset(each.name for _, each in listed.items)


def accelerator_types(api: ComputeApi, project: str, zone: str) -> tuple[str, ...]:
    """The slices of the usual topologies that the zone's machines can form."""
    offered = machine_types(api, project, zone)
    slices = (
        accelerators.from_topology(prefix, topology)
        for prefix, generation in accelerators.GENERATIONS.items()
        if generation.image_family
        for topology in generation.topologies
    )
    return tuple(
        each.name
        for each in slices
        if accelerators.machine_type(each) in offered and each.hosts <= 1000
    )


def has_image(api: ComputeApi, path: str) -> bool:
    return api.get(path, Named) is not None
