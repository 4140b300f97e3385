"""One slice, as Slurm, the cloud and the cache each see it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from slurm_tpu.config.model import Config, Nodeset, Timeouts
from slurm_tpu.core import labels
from slurm_tpu.core.cloud import Fault, Queued, QueueState, Ref, Tpu, TpuState
from slurm_tpu.core.hosts import Host, Job
from slurm_tpu.core.memory import Record, Request
from slurm_tpu.core.slices import Slice, host_run
from slurm_tpu.core.snapshot import CloudView, Snapshot

_DEAD = (TpuState.PREEMPTED, TpuState.TERMINATED, TpuState.BROKEN)
_OFF = (*_DEAD, TpuState.STOPPING, TpuState.STOPPED, TpuState.DELETING)
_QUEUE_OVER = (QueueState.FAILED, QueueState.SUSPENDING, QueueState.SUSPENDED)


class Holding(Struct, frozen=True):
    """What we have under one name in one zone: a TPU, its queued resource, or both."""

    ref: Ref
    labels: dict[str, str]
    accelerator_type: str
    tpu: Tpu | None = None
    queue: Queued | None = None

    @property
    def state(self) -> TpuState | None:
        return self.tpu.state if self.tpu else None

    @property
    def live(self) -> bool:
        """A job could be running on it."""
        return self.tpu is not None and self.tpu.state not in _OFF

    @property
    def queue_over(self) -> bool:
        """Google takes a queued TPU back by deleting it, and says so only on the queue."""
        return self.queue is not None and self.queue.state in _QUEUE_OVER

    @property
    def dead(self) -> bool:
        """It will never run again, yet holds quota."""
        return self.state in _DEAD or (self.queue_over and not self.live)

    @property
    def rung(self) -> str:
        return self.labels.get(labels.RUNG, "")


class View(Struct, frozen=True):
    snapshot: Snapshot
    name: str
    host_names: tuple[str, ...]
    slice: Slice | None  # None for a stray: a TPU of ours that the config has no slice for
    hosts: tuple[Host, ...]  # those that Slurm knows
    jobs: tuple[Job, ...]  # lately finished ones too
    holding: Holding | None
    duplicates: tuple[Holding, ...]
    strangers: tuple[Holding, ...]
    record: Record
    request: Request | None  # not yet heard
    rollout: str = ""  # where its nodeset's rollout stands, if its TPU is due to be replaced
    may_replace: bool = False  # its turn has come

    @property
    def now(self) -> float:
        return self.snapshot.now

    @property
    def nodeset(self) -> Nodeset:
        assert self.slice, "a stray has no nodeset"
        return self.slice.nodeset

    @property
    def timeouts(self) -> Timeouts:
        return self.nodeset.timeouts if self.slice else self.snapshot.config.timeouts

    @property
    def state(self) -> TpuState | None:
        return self.holding.state if self.holding else None

    @property
    def live(self) -> bool:
        return self.holding is not None and self.holding.live

    @property
    def active_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    @property
    def running_job(self) -> Job | None:
        return next((job for job in self.jobs if job.running), None)

    @property
    def occupied(self) -> bool:
        """Slurm shows a job on a host that has booted."""
        return self.running_job is not None or any(
            host.allocated and host.registered for host in self.hosts
        )

    @property
    def kept_until(self) -> float:
        """When its keep ends or ended, or 0. An admin's `state=resume` lifts a keep too."""
        return max((h.kept_until for h in self.hosts if not h.reason_is_spent), default=0)

    @property
    def kept(self) -> bool:
        """An admin wants its TPU left up, and it may have one."""
        return self.now < self.kept_until and (self.live or not self.known)

    @property
    def refs(self) -> list[Ref]:
        """Every place where its TPU could be."""
        refs = [holding.ref for holding in (self.holding, *self.duplicates) if holding]
        if self.record.ref:
            refs.append(self.record.ref)
        if self.slice:
            refs += [Ref(self.nodeset.project_id, zone, self.name) for zone in self.nodeset.zones]
        return list(dict.fromkeys(refs))

    @property
    def known(self) -> bool:
        """We see its TPU, or know that it has none."""
        cloud, own = self.snapshot.cloud, self.holding.ref if self.holding else self.record.ref
        if own and (self.holding or self.record.accounted):
            return cloud.knows(own.project, own.zone)
        # One silent zone must not stop a slice that we know to have nothing there.
        enough = any if self.record.accounted and self.slice else all
        return enough(cloud.knows(ref.project, ref.zone) for ref in self.refs)

    @property
    def read_fault(self) -> Fault | None:
        for ref in self.refs:
            if fault := self.snapshot.cloud.fault_at(ref.project, ref.zone):
                return Fault(fault.kind, f"{ref.zone}: {fault.message}")
        return None

    def noting(self, **changes: Any) -> "View":
        """The same view, with changes to its record."""
        return structs.replace(self, record=structs.replace(self.record, **changes))


class Inventory(Struct, frozen=True):
    """The cloud's contents by name, sorted into ours and other people's."""

    ours: dict[str, list[Holding]]
    strangers: dict[str, list[Holding]]

    def unmanaged(self, owner: str) -> list[Holding]:
        """Those that we made, and will not touch, as their cluster_name or id is not ours."""
        found = (each for group in self.strangers.values() for each in group)
        return [each for each in found if each.labels.get(labels.OWNER) == owner]


def take_inventory(cloud: CloudView, config: Config, owner: str) -> Inventory:
    ours: dict[str, list[Holding]] = defaultdict(list)
    strangers: dict[str, list[Holding]] = defaultdict(list)
    for ref in {**cloud.tpus, **cloud.queues}:
        tpu, queue = cloud.tpus.get(ref), cloud.queues.get(ref)
        # The TPU's labels decide, as `adopt` cannot change those of its queued resource.
        main = tpu or cloud.queues[ref]
        if tpu and queue and not tpu.queued and queue.labels.get(labels.OWNER) != owner:
            queue = None  # someone else's, which only shares the name
        holding = Holding(ref, main.labels, main.accelerator_type, tpu, queue)
        mine = labels.is_ours(ref.name, main.labels, config.cluster_name, owner)
        (ours if mine else strangers)[ref.name].append(holding)
    return Inventory(dict(ours), dict(strangers))


def find_strays(inventory: Inventory, slices: dict[str, Slice]) -> dict[str, tuple[str, ...]]:
    """The hosts of each TPU of ours that no configured slice has the name and size of."""
    strays = {}
    for name, holdings in inventory.ours.items():
        size = len(slices[name].hosts) if name in slices else None
        for holding in holdings:
            count = labels.host_count(holding.labels) or size
            if count is None or count != size:
                strays[name] = _host_names(holding, count)
    return strays


def _host_names(holding: Holding, count: int | None) -> tuple[str, ...]:
    addresses = holding.tpu.addresses if holding.tpu else ()
    return host_run(holding.ref.name, count or len(addresses) or 1)


def units_in_scope(
    slices: dict[str, Slice], strays: dict[str, tuple[str, ...]], scope: frozenset[str] | None
) -> dict[str, tuple[str, ...]]:
    """What to plan for. A stray stands in for the slices whose hosts it has, until it is gone."""
    chosen = slices.values() if scope is None else [slices[n] for n in sorted(scope) if n in slices]
    if not strays:
        return {slice_.name: slice_.hosts for slice_ in chosen}
    wanted = {host for slice_ in chosen for host in slice_.hosts}
    taken = {host for hosts in strays.values() for host in hosts}
    units = {slice_.name: slice_.hosts for slice_ in chosen if taken.isdisjoint(slice_.hosts)}
    for name, hosts in strays.items():
        if scope is None or name in scope or not wanted.isdisjoint(hosts):
            units[name] = hosts
    return units


def build_views(snapshot: Snapshot, inventory: Inventory) -> list[View]:
    strays = find_strays(inventory, snapshot.slices)
    units = units_in_scope(snapshot.slices, strays, snapshot.policy.slices)
    for name in _forgotten(snapshot):
        units.setdefault(name, (name,))
        strays.setdefault(name, (name,))
    jobs_on = _jobs_by_host(snapshot.slurm.jobs)
    return [
        _view(snapshot, inventory, name, hosts, name in strays, jobs_on)
        for name, hosts in units.items()
    ]


def view_of_stranger(snapshot: Snapshot, holding: Holding) -> View:
    """As if it were a stray of ours."""
    name = holding.ref.name
    count = labels.host_count(holding.labels)
    hosts = _host_names(holding, count) if labels.is_node_name(name) else (name,)
    alone = Inventory({name: [holding]}, {})
    return _view(snapshot, alone, name, hosts, True, _jobs_by_host(snapshot.slurm.jobs))


def _forgotten(snapshot: Snapshot) -> list[str]:
    """Slices that only the cache still knows."""
    memory, scope = snapshot.memory, snapshot.policy.slices
    names = (memory.records.keys() | memory.requests.keys()) - snapshot.slices.keys()
    return sorted(names if scope is None else names & scope)


def _jobs_by_host(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    index = defaultdict(list)
    for job in jobs:
        for host in job.hosts:
            index[host].append(job)
    return index


def _view(
    snapshot: Snapshot,
    inventory: Inventory,
    name: str,
    host_names: tuple[str, ...],
    stray: bool,
    jobs_on: dict[str, list[Job]],
) -> View:
    known = snapshot.slurm.hosts
    hosts = tuple(known[host] for host in host_names if host in known)
    jobs = {job.id: job for host in host_names for job in jobs_on.get(host, ())}
    record = snapshot.memory.records.get(name) or Record()
    request = snapshot.memory.requests.get(name)
    holdings = inventory.ours.get(name, [])
    if len(holdings) > 1:
        holdings = sorted(holdings, key=lambda holding: _rank(holding, hosts, record))
    return View(
        snapshot=snapshot,
        name=name,
        host_names=host_names,
        slice=None if stray else snapshot.slices[name],
        hosts=hosts,
        jobs=tuple(jobs.values()),
        holding=holdings[0] if holdings else None,
        duplicates=tuple(holdings[1:]),
        strangers=tuple(inventory.strangers.get(name, ())),
        record=record,
        request=request if request and request.at > record.heard else None,
    )


def serves(holding: Holding, hosts: Iterable[Host]) -> bool:
    """Slurm sends these hosts' work to this TPU."""
    addresses = holding.tpu.addresses if holding.tpu and holding.live else ()
    return any(host.address in addresses for host in hosts)


def _rank(holding: Holding, hosts: tuple[Host, ...], record: Record) -> tuple[object, ...]:
    """Of several under one name, the first is the slice's own."""
    return not serves(holding, hosts), not holding.live, holding.ref != record.ref, holding.ref
