"""Makes another owner's TPUs ours, which happens only when an admin asks."""

from functools import partial
from itertools import groupby
from operator import attrgetter

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.config.model import Config
from slurm_tpu.core.model import inventory, labels
from slurm_tpu.core.model.cloud import CloudSlice, Ref, TpuState, UnusedResource
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.inventory import take_inventory
from slurm_tpu.core.model.site import Site, owner_hash
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.driver import cloud_reads, unused
from slurm_tpu.driver.ports import Ports, gather
from slurm_tpu.driver.processes import Client
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.state.cache import AdoptTask

_TIMEOUT = 300
_POLL = 1
_TOO_SLOW = f"Google has not finished after {_TIMEOUT} s; run this again"
_name = attrgetter("name")


def candidates(
    config: Config, site: Site, ports: Ports, old: str | None = None
) -> list[CloudSlice]:
    """Returns the TPUs that this cluster may have made before it was renamed.

    `old` keeps only those of one owner, given as its SlurmctldHost or as its label.
    """
    used = inventory.locations_in_use(config, ports.cache.read(ports.runtime.now()))
    cloud = cloud_reads.list_everywhere(ports, used)
    if places := list(cloud.unreadable_places()):
        raise Error(f"cannot list TPUs in {places[0]}")
    return [
        found
        for group in take_inventory(cloud, config, site.owner).foreign.values()
        for found in group
        if _was_ours(found.labels, config, site, old)
        and labels.has_given_name(found.ref.name, found.labels)
    ]


def unused_candidates(
    config: Config, site: Site, ports: Ports, old: str | None = None
) -> list[UnusedResource]:
    """Returns a former owner's unused shared resources, which can be deleted but not relabelled."""
    found = unused.find(
        ports, inventory.locations_in_use(config, ports.cache.read(ports.runtime.now()))
    )
    if found.errors:
        raise Error(found.errors[0])
    return [each for each in found.resources if _was_ours(each.labels, config, site, old)]


def refuse_several_owners(found: list[CloudSlice | UnusedResource]) -> None:
    """Raises UsageError unless all have one owner, as another owner may be a live cluster."""
    if len({each.labels[labels.OWNER] for each in found}) > 1:
        raise UsageError("these have several owners; name one with --from")


def adopt(cloud_slices: list[CloudSlice], site: Site, client: Client) -> dict[str, str]:
    """Makes the TPUs ours, and returns why each that failed did so, by name.

    Each is read again by name, as it may have been granted or lost since it was listed.
    """
    ports = client.driver.ports
    runtime = ports.runtime
    left = {found.ref: found.labels for found in cloud_slices}
    causes: dict[Ref, str] = {}
    deadline = runtime.now() + _TIMEOUT
    while left and runtime.now() < deadline:
        causes |= _round(left, client, site)
        left = {ref: old for ref, old in left.items() if ref not in causes}
        runtime.sleep(_POLL if left else 0)
    causes |= dict.fromkeys(left, _TOO_SLOW)
    now = runtime.now()
    ports.event_log.append(
        [
            Event(
                now,
                h.ref.name,
                EventKind.ADOPTED,
                f"from {h.labels[labels.OWNER]}",
                zone=h.ref.zone,
            )
            for h in cloud_slices
            if not causes[h.ref]
        ]
    )
    return {ref.name: cause for ref, cause in causes.items() if cause}


def _round(left: dict[Ref, dict[str, str]], client: Client, site: Site) -> dict[Ref, str]:
    """Tries once to adopt each TPU.

    Returns those that are finished, each with why it failed, or with "" if it is ours or gone.
    """
    ports, config = client.driver.ports, client.driver.config
    found, unread = _get_by_name(list(left), config, site, ports)
    theirs = [each for each in found if labels.same_owner(each.labels, left[each.ref])]
    done = dict.fromkeys(left.keys() - unread - {each.ref for each in theirs}, "")
    done |= {each.ref: "its owner has changed" for each in found if each not in theirs}

    ours = {labels.CLUSTER: config.cluster_name, labels.OWNER: site.owner}
    usable = list(filter(_takes_labels, theirs))
    causes = gather(ports.runtime, [partial(_relabel, each, ours, ports) for each in usable])
    done |= {each.ref: cause for each, cause in zip(usable, causes, strict=True)}

    if rest := {each.ref: each.labels for each in theirs if each not in usable}:
        errors = client.ask(AdoptTask(tuple(rest.items())))
        client.driver.resign()  # so that another process can drive while labels are set
        done |= dict.fromkeys(rest, errors[0]) if errors else {}
    return done


def _takes_labels(found: CloudSlice) -> bool:
    """Returns whether the TPU can be relabelled.

    The VMs of a failed slice can be, and must be, as they may still be up and open to jobs.
    """
    return found.state in (TpuState.READY, TpuState.STOPPED) or (found.dead and bool(found.vms))


def _get_by_name(
    refs: list[Ref], config: Config, site: Site, ports: Ports
) -> tuple[list[CloudSlice], set[Ref]]:
    """Returns the TPUs among `refs` that are not ours, and the refs that could not be read."""
    by_name = {name: list(group) for name, group in groupby(sorted(refs, key=_name), key=_name)}
    nothing = CloudSnapshot(listed=frozenset(ref.location for ref in refs))
    cloud, faults = cloud_reads.get_by_name(ports, nothing, by_name)
    foreign = take_inventory(cloud, config, site.owner).foreign
    found = [each for name, group in foreign.items() for each in group if name not in faults]
    return found, {ref for name in faults for ref in by_name[name]}


def _was_ours(found: dict[str, str], config: Config, site: Site, old: str | None) -> bool:
    """Returns whether the labels have our cluster_name or our owner, but not both."""
    its_cluster, its_owner = found.get(labels.CLUSTER), found.get(labels.OWNER)
    if not its_cluster or not its_owner:
        return False
    if old is not None and its_owner not in (old, owner_hash(site.cluster_name, old)):
        return False
    return (its_cluster == config.cluster_name) != (its_owner == site.owner)


def _relabel(found: CloudSlice, ours: dict[str, str], ports: Ports) -> str:
    """Sets our labels on the TPU and waits for Google. Returns why that failed, or ""."""
    cloud, runtime = ports.cloud[found.ref.api], ports.runtime
    try:
        name = cloud.relabel(found.ref, found.labels | ours | {labels.NAME: found.ref.name})
        deadline = runtime.now() + _TIMEOUT
        while not (operation := cloud.get_operation(name)).done:
            if runtime.now() > deadline:
                return _TOO_SLOW
            runtime.sleep(_POLL)
    except CloudError as error:
        return str(error)
    return operation.fault.message if operation.fault else ""
