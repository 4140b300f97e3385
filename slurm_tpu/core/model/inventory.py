"""The cloud's slices, sorted into ours and other people's, and matched to the config."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext

from msgspec import Struct

from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import CacheState, SliceRecord
from slurm_tpu.core.model.cloud import EVERY_ZONE, CloudSlice, Location, Ref
from slurm_tpu.core.model.problems import Guard
from slurm_tpu.core.model.slices import Slice, host_run
from slurm_tpu.core.model.snapshot import CloudSnapshot, Snapshot


def locations_of(nodeset: Nodeset) -> list[Location]:
    """Returns every location in which the nodeset may ask for a TPU, in the order tried."""
    project = nodeset.project_id
    found = (
        Location(project, zone, entry.api) for entry in nodeset.capacity for zone in entry.zones
    )
    return list(dict.fromkeys(found))


def refs_of(nodeset: Nodeset, name: str) -> list[Ref]:
    return [Ref(project, zone, name, api) for project, zone, api in locations_of(nodeset)]


def locations_in_use(config: Config, cached: CacheState) -> set[Location]:
    """Returns the projects, each with an API, in which the config or the cache expects TPUs."""
    return {
        Location(project, EVERY_ZONE, api)
        for api in Api
        for project in (*config.projects_on(api), *cached.projects_on(api))
    }


def locations_to_list(projects: Iterable[str], used: set[Location]) -> set[Location]:
    """Returns what must be listed to find every TPU in those projects.

    Compute Engine is asked only where it is used, as that takes further roles. The TPU API is
    always asked: a project may have moved away from it, and the cache may have been lost since.
    """
    names = set(projects)
    return {Location(name) for name in names} | {each for each in used if each.project in names}


HostsBySlice = dict[str, tuple[str, ...]]


class Inventory(Struct, frozen=True):
    """The cloud's TPUs, sorted into ours and other owners', by a name that zones may share."""

    ours: dict[str, list[CloudSlice]]
    foreign: dict[str, list[CloudSlice]]


def is_unmanaged(foreign: CloudSlice, snapshot: Snapshot) -> bool:
    """Returns whether we pay for a TPU that we must not touch, as its labels or name differ."""
    record = snapshot.cache_state.records.get(foreign.ref.name)
    made_by_us = record is not None and was_made_for(record, foreign)
    return made_by_us or foreign.labels.get(labels.OWNER) == snapshot.site.owner


def unmanaged_warning(found: CloudSlice) -> str:
    """Returns the warning about a TPU that we made or that has our labels, but do not manage."""
    if not labels.has_given_name(found.ref.name, found.labels):
        return (
            f"a TPU in {found.ref.zone} has our labels and a name that we did not give, so it may"
            " be a copy; it is billed and left alone, so delete it or remove its slurm_tpu labels"
        )
    return (
        f"this controller's TPU in {found.ref.zone} is billed and not managed, as cluster_name,"
        " ClusterName or SlurmctldHost has changed; undo that, run `slurm-tpu adopt`, or delete it"
    )


def was_made_for(record: SliceRecord, foreign: CloudSlice) -> bool:
    """Returns whether a TPU with another owner's labels is the one that this record made.

    That happens when the controller is renamed. A copy of the controller has the same records, so
    only an admin's `adopt` makes the TPU ours again.
    """
    granted = record.tpu.seen is not None or bool(record.tpu.call and record.tpu.call.operation)
    return record.tpu.ref == foreign.ref and granted and labels.OWNER in foreign.labels


def take_inventory(
    cloud: CloudSnapshot, config: Config, owner: str, guard: Guard = nullcontext
) -> Inventory:
    ours: dict[str, list[CloudSlice]] = defaultdict(list)
    foreign: dict[str, list[CloudSlice]] = defaultdict(list)
    for ref, found in cloud.slices.items():
        with guard(ref.name):
            mine = labels.is_ours(ref.name, found.labels, config.cluster_name, owner)
            (ours if mine else foreign)[ref.name].append(found)
    return Inventory(dict(ours), dict(foreign))


def find_unconfigured(
    inventory: Inventory, slices: dict[str, Slice], guard: Guard = nullcontext
) -> HostsBySlice:
    """Returns the hosts of each TPU of ours that no configured slice has the name and size of."""
    unconfigured = {}
    for name, group in inventory.ours.items():
        size = len(slices[name].hosts) if name in slices else None
        for found in group:
            count = labels.host_count(found.labels) or size
            if count is None or count != size:
                with guard(name):
                    unconfigured[name] = host_names_of(found, count)
    return unconfigured


def host_names_of(found: CloudSlice, count: int | None) -> tuple[str, ...]:
    return host_run(found.ref.name, count or len(found.addresses) or 1)


def units_in_scope(
    slices: dict[str, Slice], unconfigured: HostsBySlice, scope: frozenset[str] | None
) -> HostsBySlice:
    """Returns the hosts of each slice to plan for.

    An unconfigured TPU takes the place of the slices whose hosts it has.
    """
    chosen = slices.values() if scope is None else [slices[n] for n in sorted(scope) if n in slices]
    if not unconfigured:
        return {slice_.name: slice_.hosts for slice_ in chosen}
    wanted = {host for slice_ in chosen for host in slice_.hosts}
    taken = {host for hosts in unconfigured.values() for host in hosts}
    units = {slice_.name: slice_.hosts for slice_ in chosen if taken.isdisjoint(slice_.hosts)}
    for name, hosts in unconfigured.items():
        if scope is None or name in scope or not wanted.isdisjoint(hosts):
            units[name] = hosts
    return units
