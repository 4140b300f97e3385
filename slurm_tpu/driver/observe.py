"""Takes the snapshot from which a round plans."""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.fleet import throttles
from slurm_tpu.core.fleet.capacity import LISTING_LAG
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import READS, CacheState, Phase, Request, SliceRecord
from slurm_tpu.core.model.cloud import Fault, FaultKind, Location, Ref
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.inventory import (
    Inventory,
    find_unconfigured,
    locations_in_use,
    locations_of,
    locations_to_list,
    take_inventory,
    units_in_scope,
)
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices, pooled_nodesets
from slurm_tpu.core.model.snapshot import CloudSnapshot, Destroy, Policy, SlurmSnapshot, Snapshot
from slurm_tpu.core.slice.running import hosts_to_check
from slurm_tpu.driver import cloud_reads
from slurm_tpu.driver.cloud_reads import ReportSchedule
from slurm_tpu.driver.memory import Memory
from slurm_tpu.driver.ports import Ports
from slurm_tpu.driver.queue_reads import with_constraints

# Seconds between reads of the jobs while no node changes, as squeue makes slurmctld send them all.
_JOBS_EVERY = 5


class Observer:
    """Reads from Slurm and the cloud only what the slices of a round need."""

    def __init__(
        self, config: Config, site: Site, ports: Ports, memory: Memory, reports: ReportSchedule
    ) -> None:
        self.config = config
        self.site = site
        self._ports = ports
        self._memory = memory
        self.slices = all_slices(config)
        pooled = {nodeset.name for nodeset in pooled_nodesets(config)}
        self._pooled = frozenset(
            n for n, each in self.slices.items() if each.nodeset.name in pooled
        )
        self._listed_whole: set[Location] = set()  # projects that were listed in every zone
        self._listed_for: tuple[float, dict[str, Request]] = (0, {})  # born_at, and requests
        self._seen_at: set[Location] = set()
        self._seen_queued = False  # so later listings must include the queue
        self._reports = reports
        self._last_slurm = SlurmSnapshot({})
        self._jobs_read = float("-inf")

    def observe(self, policy: Policy) -> Snapshot:
        """Returns a snapshot of the slices in the policy's scope.

        The cloud is read first, so that what Slurm says about who wants a TPU is the fresher.
        """
        ports, scope, cache_state = self._ports, policy.slices, self._memory.state
        self._wait_for_throttle(cache_state)
        records = {n: r for n, r in cache_state.records.items() if scope is None or n in scope}
        cloud = self._list(cache_state, scope, records.values())
        cloud = cloud_reads.with_unlisted_conflicts(ports, cloud, self.slices, records)
        inventory = take_inventory(cloud, self.config, self.site.owner)
        hosts = self._hosts_in_scope(inventory, scope, cache_state)
        cloud = cloud_reads.with_addresses(ports, cloud, inventory, cache_state.records, scope)
        cloud = structs.replace(
            cloud,
            operations=cloud_reads.read_operations(
                ports, _unconfirmed_operations(records, inventory)
            ),
            reports=cloud_reads.read_reports(
                ports,
                self._reports.due(records, cloud, ports.runtime.now()),
            ),
        )
        self._reports.note(cloud.reports)
        return Snapshot(
            slurm=self._read_slurm(hosts, cache_state, policy, fresh=scope is None),
            now=ports.runtime.now(),
            utc_offset=ports.runtime.utc_offset(),
            config=self.config,
            slices=self.slices,
            site=self.site,
            cloud=cloud,
            cache_state=cache_state,
            policy=policy,
        )

    def recheck(
        self, snapshot: Snapshot, refs: dict[str, list[Ref]]
    ) -> tuple[Snapshot, dict[str, Fault]]:
        """Reads those TPUs by name, and then Slurm again.

        Returns the updated snapshot, and the fault of each slice that could not be read.
        """
        ports = self._ports
        cloud, faults = cloud_reads.get_by_name(
            ports, snapshot.cloud, refs, lambda r: _may_be_queued(snapshot, r)
        )
        self._slow_down_if_limited(faults.values())
        inventory = take_inventory(cloud, self.config, self.site.owner)
        hosts = self._hosts_in_scope(inventory, snapshot.policy.slices, snapshot.cache_state)
        records = {name: r for name, r in snapshot.cache_state.records.items() if name in refs}
        cloud = cloud_reads.with_addresses(ports, cloud, inventory, records, frozenset(refs))
        unconfirmed = _unconfirmed_operations(records, inventory)
        unread = {name: api for name, api in unconfirmed.items() if name not in cloud.operations}
        operations = cloud.operations | cloud_reads.read_operations(ports, unread)
        cloud = structs.replace(cloud, operations=operations)
        slurm = self._read_slurm(hosts, snapshot.cache_state, snapshot.policy, fresh=True)
        if idle := hosts_to_check(snapshot, refs):
            slurm = structs.replace(slurm, last_busy=ports.slurm.last_busy(idle))
        return structs.replace(snapshot, cloud=cloud, slurm=slurm), faults

    def find_interrupted(self) -> frozenset[str]:
        """Returns the running slices whose TPU has stopped working, with one listing a project."""
        cached = self._memory.state
        running = {
            record.tpu.ref: record
            for record in cached.records.values()
            if record.tpu.ref and record.phase is Phase.RUNNING
        }
        zones = {ref.location for ref in running}
        spread = Counter(zone.project_wide for zone in zones)
        asked = {zone.project_wide if spread[zone.project_wide] > 1 else zone for zone in zones}
        self._wait_for_throttle(cached)
        ports = self._ports
        cloud = cloud_reads.list_locations(ports, sorted(asked), False)
        self._slow_down_if_limited(cloud.unreadable.values())
        return frozenset(
            ref.name
            for ref, found in cloud.slices.items()
            if ref in running and not found.live and found.state is not running[ref].tpu.seen
        )

    def _list(
        self, cache_state: CacheState, scope: frozenset[str] | None, records: Iterable[SliceRecord]
    ) -> CloudSnapshot:
        """Lists the zones that the slices in scope use.

        A full pass or a new request lists every zone, as a slice may already have a TPU anywhere.
        """
        self._forget_listings_if_stale(cache_state, scope)
        nodesets = self._nodesets(self._with_pools(scope, cache_state))
        recorded = [record for record in records if record.tpu.ref]
        zones = {location for nodeset in nodesets for location in locations_of(nodeset)}
        zones |= {record.tpu.ref.location for record in recorded if record.tpu.ref}
        used, projects = locations_in_use(self.config, cache_state), {z.project for z in zones}
        if scope is None:
            projects |= {each.project for each in used}
        elif not self._listed_whole:
            projects |= cache_state.projects | cache_state.compute_projects
        wide = locations_to_list(projects, used)
        wide -= set() if scope is None else self._listed_whole
        asked = wide | {zone for zone in zones | self._seen_at if zone.project_wide not in wide}
        queued = self._seen_queued or any(r.tpu.queued for r in recorded)
        queued |= bool(wide) or any(map(_has_queued_entry, nodesets))
        ports = self._ports
        cloud = cloud_reads.list_locations(ports, sorted(asked), queued, optional=wide - used)
        self._listed_whole |= wide & cloud.listed
        self._slow_down_if_limited(cloud.unreadable.values())
        return cloud

    def _forget_listings_if_stale(self, cached: CacheState, scope: frozenset[str] | None) -> None:
        """Has every zone listed again if there is a new request, or the cache was rebuilt."""
        requests = {n: r for n, r in cached.requests.items() if scope is None or n in scope}
        born_at, known = self._listed_for
        if born_at != cached.born_at or not requests.items() <= known.items():
            self._listed_whole.clear()
        self._listed_for = cached.born_at, requests

    def _nodesets(self, scope: frozenset[str] | None) -> list[Nodeset]:
        if scope is None:
            return list(self.config.nodesets)
        found = [self.slices[name].nodeset for name in scope if name in self.slices]
        return list({nodeset.name: nodeset for nodeset in found}.values())

    def _with_pools(
        self, scope: frozenset[str] | None, cached: CacheState
    ) -> frozenset[str] | None:
        """Returns the scope, with all pooled slices if a slice in it may yet ask for chips."""
        mine = (cached.records.get(name, SliceRecord()) for name in self._pooled & (scope or set()))
        settled = (
            r.phase is Phase.RUNNING or (r.boot.ready_at and r.phase is Phase.WAKING) for r in mine
        )
        return scope if scope is None or all(settled) else scope | self._pooled

    def _hosts_in_scope(
        self, inventory: Inventory, scope: frozenset[str] | None, cache_state: CacheState
    ) -> list[str] | None:
        """Returns the nodes to read, or None for all, and notes where their TPUs were seen."""
        scope = self._with_pools(scope, cache_state)
        if scope is None:
            return None
        units = units_in_scope(self.slices, find_unconfigured(inventory, self.slices), scope)
        found = (inventory.ours, inventory.foreign)
        held = [each for name in units for group in found for each in group.get(name, ())]
        self._seen_at |= {each.ref.location for each in held}
        self._seen_queued |= any(each.queued for each in held)
        # While the cache is young, only Slurm can say which other slices count against a limit.
        young = self._ports.runtime.now() < cache_state.born_at + LISTING_LAG
        entries = (entry for nodeset in self._nodesets(scope) for entry in nodeset.capacity)
        if young and any(entry.max_slices for entry in entries):
            return None
        return [host for hosts in units.values() for host in hosts]

    def _read_slurm(
        self, names: list[str] | None, cache_state: CacheState, policy: Policy, fresh: bool
    ) -> SlurmSnapshot:
        if isinstance(policy.intent, Destroy) and policy.intent.without_slurm:
            return SlurmSnapshot({})
        slurm, now, last = self._ports.slurm, self._ports.runtime.now(), self._last_slurm
        records = [cache_state.records.get(name, SliceRecord()) for name in policy.slices or ()]
        hosts = slurm.hosts(names)
        fresh |= any(
            r.requeue and (r.phase is not Phase.RELEASING or r.wait.blocked) for r in records
        )
        if fresh or hosts != last.hosts or abs(now - self._jobs_read) >= _JOBS_EVERY:
            needs_queue = policy.slices is None or any(map(_awaits_requeue, records))
            updated = None if fresh or needs_queue else self._with_same_jobs(hosts)
            last = updated or self._read_all_jobs(hosts, names, needs_queue)
            if policy.slices is None:
                last = with_constraints(last, slurm, self.config, self.site, self.slices)
            self._last_slurm, self._jobs_read = last, now
        if names is not None and (others := _other_hosts_of_jobs(last)):
            return structs.replace(last, hosts=slurm.hosts(others) | hosts)
        return last

    def _with_same_jobs(self, hosts: dict[str, Host]) -> SlurmSnapshot | None:
        """Reads the jobs on these hosts again by id, which spares slurmctld sending its queue.

        Returns None if any job may have come to the hosts or left them.
        """
        last = self._last_slurm
        if last.pending is not None or _allocation(hosts) != _allocation(last.hosts):
            return None
        before = {job.id: job for job in last.index.on_hosts(hosts) if not job.finished}
        after = {job.id: job for job in self._ports.slurm.jobs(before)} if before else {}
        if any(
            n not in after or after[n].finished or after[n].hosts != before[n].hosts for n in before
        ):
            return None
        return SlurmSnapshot(hosts, tuple(after.get(job.id, job) for job in last.jobs))

    def _read_all_jobs(
        self, hosts: dict[str, Host], names: list[str] | None, needs_queue: bool
    ) -> SlurmSnapshot:
        if not needs_queue:
            found = SlurmSnapshot(hosts, self._ports.slurm.jobs())
            if not any(job.het_leader for job in found.index.on_hosts(hosts)):
                return found
        return SlurmSnapshot(hosts, *self._ports.slurm.queue(names))

    def _wait_for_throttle(self, cache_state: CacheState) -> None:
        pace, runtime = cache_state.throttles.get(READS), self._ports.runtime
        if pace and not throttles.allowance(pace, runtime.now()):
            runtime.sleep(max(0, pace.next_at - runtime.now()))

    def _slow_down_if_limited(self, faults: Iterable[Fault]) -> None:
        if any(fault.kind is FaultKind.RATE_LIMIT for fault in faults):
            self._memory.slow_down(READS)


def _unconfirmed_operations(
    records: dict[str, SliceRecord], inventory: Inventory
) -> dict[str, Api]:
    """Returns the operations whose effect the listing does not show.

    Only these are polled, so the number of calls grows with failures and not with slices.
    """
    operations = {}
    for name, record in records.items():
        call, ref = record.tpu.call, record.tpu.ref
        cloud_slice = next((h for h in inventory.ours.get(name, ()) if h.ref == ref), None)
        if ref and call and call.operation and not calls.has_taken_effect(call, cloud_slice):
            operations[call.operation] = ref.api
    return operations


def _has_queued_entry(nodeset: Nodeset) -> bool:
    return any(entry.queued for entry in nodeset.capacity)


def _may_be_queued(snapshot: Snapshot, ref: Ref) -> bool:
    record = snapshot.cache_state.records.get(ref.name)
    known = (snapshot.cloud.slices.get(ref), record.tpu if record else None)
    slice_ = snapshot.slices.get(ref.name)
    if slice_ and _has_queued_entry(slice_.nodeset):
        return True
    return any(each.queued for each in known if each)


def _awaits_requeue(record: SliceRecord) -> bool:
    return bool(record.requeue or (record.failure and record.failure.retry))


def _allocation(hosts: dict[str, Host]) -> dict[str, bool]:
    return {name: host.allocated for name, host in hosts.items()}


def _other_hosts_of_jobs(slurm: SlurmSnapshot) -> list[str]:
    """Returns the hosts outside the snapshot that its jobs also have, or had.

    A job that fails on one slice must be taken off its other slices too.
    """
    groups = {job.group for job in slurm.index.on_hosts(slurm.hosts)}
    parts = (job for group in sorted(groups) for job in slurm.index.components(group))
    return [host for job in parts for host in job.hosts if host not in slurm.hosts]
