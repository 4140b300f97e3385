"""Where to look for TPUs."""

from collections.abc import Iterable

from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.values.cache_state import CacheState
from slurm_tpu.core.values.cloud import EVERY_ZONE, Location, Ref


def on_ladder(nodeset: Nodeset) -> list[Location]:
    """Every place in which the nodeset may ask for a TPU, in the order first tried."""
    project = nodeset.project_id
    found = (Location(project, zone, rung.api) for rung in nodeset.capacity for zone in rung.zones)
    return list(dict.fromkeys(found))


def refs_on_ladder(nodeset: Nodeset, name: str) -> list[Ref]:
    return [Ref(project, zone, name, api) for project, zone, api in on_ladder(nodeset)]


def in_use(config: Config, cached: CacheState) -> set[Location]:
    """The projects, each with an API, in which the config or the cache expects TPUs."""
    return {
        Location(project, EVERY_ZONE, api)
        for api in Api
        for project in (*config.projects_on(api), *cached.projects_on(api))
    }


def everywhere(projects: Iterable[str], used: set[Location]) -> set[Location]:
    """What must be listed to find every TPU in those projects.

    Compute Engine is asked only where it is used, as that takes further roles. The TPU API always
    is: a project may have moved away from it, and the cache have been lost since.
    """
    names = set(projects)
    return {Location(name) for name in names} | {each for each in used if each.project in names}
