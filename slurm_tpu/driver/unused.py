"""Deleting what a backend made for its slices to share, once none of them uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from slurm_tpu.config.model import Api
from slurm_tpu.core.fleet import projects
from slurm_tpu.core.model import calls, inventory, labels
from slurm_tpu.core.model.cloud import Fault, Location, UnusedResource
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.driver.cloud_reads import attempt
from slurm_tpu.driver.loop import Engine
from slurm_tpu.driver.ports import Ports


@dataclass(frozen=True)
class Cleanup:
    resources: tuple[UnusedResource, ...] = ()
    errors: tuple[str, ...] = ()


def find(ports: Ports, asked: set[Location]) -> Cleanup:
    """Every owner's, in those projects."""
    places = sorted(asked)
    tasks = [partial(attempt, partial(ports.cloud[api].list_unused, p)) for p, _, api in places]
    answers = dict(zip(places, ports.runtime.gather(tasks), strict=True))
    return Cleanup(
        tuple(each for found in answers.values() if not isinstance(found, Fault) for each in found),
        tuple(
            f"cannot look for unused resources in {place}: {answer.message}"
            for place, answer in answers.items()
            if isinstance(answer, Fault)
        ),
    )


def delete(ports: Ports, resources: Sequence[UnusedResource]) -> Cleanup:
    """Asks once for each. Only a refusal that a later try would meet too is an error."""
    tasks = [
        partial(attempt, partial(ports.cloud[each.location.api].delete_unused, each))
        for each in resources
    ]
    answers = list(zip(resources, ports.runtime.gather(tasks), strict=True))
    return Cleanup(
        tuple(each for each, answer in answers if not isinstance(answer, Fault)),
        tuple(
            f"cannot delete {each.path}: {answer.message}"
            for each, answer in answers
            if isinstance(answer, Fault) and answer.kind in calls.PERMANENT
        ),
    )


def due(engine: Engine, snapshot: Snapshot) -> Cleanup:
    """Those that `remove` would delete."""
    return _not_about_to_be_used(engine, _ours(engine.ports, snapshot))


def remove(engine: Engine, snapshot: Snapshot, nodeset: str | None = None) -> Cleanup:
    """Deletes ours. With none left, a project that no longer uses Compute Engine is forgotten."""
    ours = _ours(engine.ports, snapshot)
    if ours == Cleanup():
        _forget_emptied_projects(engine, snapshot)
    found = _not_about_to_be_used(engine, ours).resources
    chosen = [each for each in found if nodeset in (None, each.labels.get(labels.NODESET))]
    deleted = delete(engine.ports, chosen)
    return Cleanup(deleted.resources, ours.errors + deleted.errors)


def _ours(ports: Ports, snapshot: Snapshot) -> Cleanup:
    """This cluster's, in the projects that the snapshot could list."""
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


def _not_about_to_be_used(engine: Engine, found: Cleanup) -> Cleanup:
    if not found.resources:
        return found
    left = projects.not_about_to_be_used(found.resources, engine.session.read())
    return Cleanup(tuple(left), found.errors)


def _forget_emptied_projects(engine: Engine, snapshot: Snapshot) -> None:
    if emptied := projects.emptied(snapshot, Api.COMPUTE, snapshot.cache_state.records):
        engine.session.update(
            lambda cached: structs.replace(
                cached, compute_projects=cached.compute_projects - emptied
            )
        )
