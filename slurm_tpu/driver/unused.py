"""Deletes the resources that slices share, such as instance templates, once no slice uses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from slurm_tpu.config.model import Api
from slurm_tpu.core.fleet import projects
from slurm_tpu.core.model import calls, inventory, labels
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.cloud import Fault, Location, UnusedResource
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.driver.cloud_reads import attempt
from slurm_tpu.driver.ports import Ports, gather


@dataclass(frozen=True)
class Cleanup:
    """The unused resources that were found or deleted, and what went wrong."""

    resources: tuple[UnusedResource, ...] = ()
    errors: tuple[str, ...] = ()
    emptied_projects: frozenset[str] = frozenset()  # where Compute Engine has nothing of ours left


def find(ports: Ports, asked: set[Location]) -> Cleanup:
    """Returns the unused resources of every owner in those projects."""
    places = sorted(asked)
    tasks = [partial(attempt, partial(ports.cloud[api].list_unused, p)) for p, _, api in places]
    answers = dict(zip(places, gather(ports.runtime, tasks), strict=True))
    return Cleanup(
        tuple(each for found in answers.values() if not isinstance(found, Fault) for each in found),
        tuple(
            f"cannot look for unused resources in {place}: {answer.message}"
            for place, answer in answers.items()
            if isinstance(answer, Fault)
        ),
    )


def delete(ports: Ports, resources: Sequence[UnusedResource]) -> Cleanup:
    """Tries once to delete each resource, and returns those that Google has agreed to delete.

    A refusal counts as an error only if a later try would be refused too.
    """
    tasks = [
        partial(attempt, partial(ports.cloud[each.location.api].delete_unused, each))
        for each in resources
    ]
    answers = list(zip(resources, gather(ports.runtime, tasks), strict=True))
    return Cleanup(
        tuple(each for each, answer in answers if not isinstance(answer, Fault)),
        tuple(
            f"cannot delete {each.path}: {answer.message}"
            for each, answer in answers
            if isinstance(answer, Fault) and answer.kind in calls.PERMANENT
        ),
    )


def due(ports: Ports, snapshot: Snapshot, state: CacheState) -> Cleanup:
    """Returns the resources that `remove` would delete."""
    ours = _ours(ports, snapshot)
    found = projects.not_about_to_be_used(ours.resources, state, snapshot.config.cluster_name)
    return Cleanup(tuple(found), ours.errors)


def remove(
    ports: Ports, snapshot: Snapshot, state: CacheState, nodeset: str | None = None
) -> Cleanup:
    """Deletes this cluster's unused resources, or one nodeset's."""
    ours = _ours(ports, snapshot)
    if ours == Cleanup():
        emptied = projects.emptied(snapshot, Api.COMPUTE, state.records)
        return Cleanup(emptied_projects=frozenset(emptied))
    found = projects.not_about_to_be_used(ours.resources, state, snapshot.config.cluster_name)
    deleted = delete(ports, [r for r in found if nodeset in (None, r.labels.get(labels.NODESET))])
    return Cleanup(deleted.resources, ours.errors + deleted.errors)


def _ours(ports: Ports, snapshot: Snapshot) -> Cleanup:
    """Returns this cluster's unused resources in the projects that the snapshot could list."""
    config, owner = snapshot.config, snapshot.site.owner
    found = find(
        ports, inventory.locations_in_use(config, snapshot.cache_state) & snapshot.cloud.listed
    )
    marked = (
        each
        for each in found.resources
        if labels.has_our_mark(each.labels, config.cluster_name, owner)
    )
    return Cleanup(tuple(marked), found.errors)
