"""Decides when a project, or a resource that slices share in it, is no longer needed."""

from collections.abc import Iterable

from slurm_tpu.config.model import Api
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import CacheState, Phase, SliceRecord
from slurm_tpu.core.model.cloud import EVERY_ZONE, Location, UnusedResource
from slurm_tpu.core.model.inventory import take_inventory
from slurm_tpu.core.model.slices import nodeset_name
from slurm_tpu.core.model.snapshot import Snapshot


def emptied(snapshot: Snapshot, api: Api, records: dict[str, SliceRecord]) -> set[str]:
    """Returns the projects that the config no longer uses on that API, if seen to have no TPU."""
    cloud, config, cached = snapshot.cloud, snapshot.config, snapshot.cache_state
    left = set(cached.projects if api is Api.TPU else cached.compute_projects)
    left.difference_update(config.projects_on(api))
    if not left:
        return left
    ours = take_inventory(cloud, config, snapshot.site.owner).ours
    held = {each.ref.location for found in ours.values() for each in found}
    held |= {record.tpu.ref.location for record in records.values() if record.tpu.ref}
    left -= {each.project for each in held.union(cloud.unreadable) if each.api is api}
    return {project for project in left if Location(project, EVERY_ZONE, api) in cloud.listed}


def not_about_to_be_used(
    unused: Iterable[UnusedResource], cached: CacheState, cluster_name: str
) -> list[UnusedResource]:
    """Returns the unused resources whose nodeset has no slice that is waiting for its TPU.

    A slice whose create finds a resource gone makes it again, so an error here costs only time.
    """
    waking = {
        nodeset_name(cluster_name, name)
        for name, record in cached.records.items()
        if record.phase is Phase.WAKING and record.tpu.seen is None
    }
    return [each for each in unused if each.labels.get(labels.NODESET) not in waking]
