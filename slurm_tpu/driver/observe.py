"""Taking a snapshot: for a round, which needs every source, or for an admin, who does not."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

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
    refs_of,
    take_inventory,
    units_in_scope,
)
from slurm_tpu.core.model.jobs import QueuedJob
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import Failure, Slice, all_slices, nodeset_name, pooled_nodesets
from slurm_tpu.core.model.snapshot import CloudSnapshot, Destroy, Policy, SlurmSnapshot, Snapshot
from slurm_tpu.core.slice.running import hosts_to_check
from slurm_tpu.driver import cloud_reads
from slurm_tpu.driver.cloud_reads import ReportSchedule
from slurm_tpu.driver.memory import Memory
from slurm_tpu.driver.ports import Ports
from slurm_tpu.reports.partial_snapshot import (
    CACHE,
    CLOUD,
    SLURM,
    PartialSnapshot,
    nodesets_tied_to,
)
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import Queue
from slurm_tpu.state import cache
from slurm_tpu.state.folder import StateError

# squeue makes slurmctld send every job it has, so a waiting process asks only now and then.
_JOBS_EVERY = 5


class Observer:
    """Asks no more of Slurm and the cloud than a round's slices need."""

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
        self._listed_whole: set[Location] = set()  # projects whose every zone we have listed
        self._listed_for: tuple[float, dict[str, Request]] = (0, {})  # the cache, and requests
        self._seen_at: set[Location] = set()
        self._seen_queued = False  # so later listings must include the queue
        self._reports = reports
        self._last_slurm = SlurmSnapshot({})
        self._jobs_read = float("-inf")

    def observe(self, policy: Policy) -> Snapshot:
        """Reads the cloud first, so that Slurm's word on who wants a TPU is the fresher."""
        ports, scope, cache_state = self._ports, policy.slices, self._memory.state
        self._wait_for_turn(cache_state)
        records = {n: r for n, r in cache_state.records.items() if scope is None or n in scope}
        cloud = self._list(cache_state, scope, records.values())
        cloud = _with_unlisted_conflicts(ports, cloud, self.slices, records)
        inventory = take_inventory(cloud, self.config, self.site.owner)
        hosts = self._hosts_in_scope(inventory, scope, cache_state)
        cloud = _with_addresses(ports, cloud, inventory, cache_state, scope)
        cloud = structs.replace(
            cloud,
            operations=cloud_reads.read_operations(
                ports.cloud, ports.runtime, _unexplained(records, inventory)
            ),
            reports=cloud_reads.read_reports(
                ports.cloud,
                ports.runtime,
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
        """Reads these by name, then Slurm once more. Returns, too, those that it could not."""
        if not refs:
            return snapshot, {}
        ports = self._ports
        cloud, faults = cloud_reads.get_by_name(
            ports.cloud, ports.runtime, snapshot.cloud, refs, lambda r: _may_be_queued(snapshot, r)
        )
        self._mind_rate_limit(faults.values())
        inventory = take_inventory(cloud, self.config, self.site.owner)
        hosts = self._hosts_in_scope(inventory, snapshot.policy.slices, snapshot.cache_state)
        cloud = _with_addresses(ports, cloud, inventory, snapshot.cache_state, frozenset(refs))
        records = {name: r for name, r in snapshot.cache_state.records.items() if name in refs}
        unexplained = _unexplained(records, inventory)
        unread = {name: api for name, api in unexplained.items() if name not in cloud.operations}
        operations = cloud.operations | cloud_reads.read_operations(
            ports.cloud, ports.runtime, unread
        )
        cloud = structs.replace(cloud, operations=operations)
        slurm = self._read_slurm(hosts, snapshot.cache_state, snapshot.policy, fresh=True)
        if idle := hosts_to_check(snapshot, refs):
            slurm = structs.replace(slurm, last_busy=ports.slurm.last_busy(idle))
        return structs.replace(snapshot, cloud=cloud, slurm=slurm), faults

    def find_interrupted(self) -> frozenset[str]:
        """The running slices whose TPU has stopped working, by one listing a project."""
        cached = self._memory.state
        running = {
            record.tpu.ref: record
            for record in cached.records.values()
            if record.tpu.ref and record.phase is Phase.RUNNING
        }
        zones = {ref.location for ref in running}
        spread = Counter(zone.project_wide for zone in zones)
        asked = {zone.project_wide if spread[zone.project_wide] > 1 else zone for zone in zones}
        self._wait_for_turn(cached)
        ports = self._ports
        cloud = cloud_reads.list_locations(ports.cloud, ports.runtime, sorted(asked), False)
        self._mind_rate_limit(cloud.unreadable.values())
        return frozenset(
            ref.name
            for ref, found in cloud.slices.items()
            if ref in running and not found.live and found.state is not running[ref].tpu.seen
        )

    def _list(
        self, cache_state: CacheState, scope: frozenset[str] | None, records: Iterable[SliceRecord]
    ) -> CloudSnapshot:
        """Lists every zone for a new request, as a TPU may be anywhere, and then those in play."""
        self._forget_listings_if_news(cache_state, scope)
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
        cloud = cloud_reads.list_locations(
            ports.cloud, ports.runtime, sorted(asked), queued, optional=wide - used
        )
        self._listed_whole |= wide & cloud.listed
        self._mind_rate_limit(cloud.unreadable.values())
        return cloud

    def _forget_listings_if_news(self, cached: CacheState, scope: frozenset[str] | None) -> None:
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
        """The slices to read: also all that share pools, if one in scope may ask for chips."""
        mine = (cached.records.get(name, SliceRecord()) for name in self._pooled & (scope or set()))
        settled = (
            r.phase is Phase.RUNNING or (r.boot.ready_at and r.phase is Phase.WAKING) for r in mine
        )
        return scope if scope is None or all(settled) else scope | self._pooled

    def _hosts_in_scope(
        self, inventory: Inventory, scope: frozenset[str] | None, cache_state: CacheState
    ) -> list[str] | None:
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

    def _wait_for_turn(self, cache_state: CacheState) -> None:
        pace, runtime = cache_state.throttles.get(READS), self._ports.runtime
        if pace and not throttles.allowance(pace, runtime.now()):
            runtime.sleep(max(0, pace.next_at - runtime.now()))

    def _mind_rate_limit(self, faults: Iterable[Fault]) -> None:
        if any(fault.kind is FaultKind.RATE_LIMIT for fault in faults):
            self._memory.slow_down(READS)


def _with_unlisted_conflicts(
    ports: Ports, cloud: CloudSnapshot, slices: dict[str, Slice], records: dict[str, SliceRecord]
) -> CloudSnapshot:
    """Adds what has taken a slice's name. A listing may leave out what no slurm-tpu has made."""
    refs = {
        name: [ref for ref in refs_of(slices[name].nodeset, name) if ref not in cloud.slices]
        for name, record in records.items()
        if record.failed_by is Failure.CONFLICT and name in slices
    }
    if not refs:
        return cloud
    found, _ = cloud_reads.get_by_name(ports.cloud, ports.runtime, cloud, refs)
    return structs.replace(cloud, slices=found.slices)


def _with_addresses(
    ports: Ports,
    cloud: CloudSnapshot,
    inventory: Inventory,
    cached: CacheState,
    scope: frozenset[str] | None = None,
) -> CloudSnapshot:
    names = inventory.ours.keys() if scope is None else inventory.ours.keys() & scope
    ours = [found for name in sorted(names) for found in inventory.ours[name]]
    return cloud_reads.with_addresses(ports.cloud, ports.runtime, cloud, ours, cached.records)


def _unexplained(records: dict[str, SliceRecord], inventory: Inventory) -> dict[str, Api]:
    """Operations whose effect the listing does not show. So polling grows only with failures."""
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
    """The hosts that jobs in scope have, or had, beside it. They stand or fall with it."""
    groups = {job.group for job in slurm.index.on_hosts(slurm.hosts)}
    parts = (job for group in sorted(groups) for job in slurm.index.components(group))
    return [host for job in parts for host in job.hosts if host not in slurm.hosts]


class ReadOnlyObserver:
    """Takes snapshots for reports, from whichever of Slurm, the cache and the cloud answer."""

    def __init__(self, config: Config, site: Site, ports: Ports, no_slurm: str = "") -> None:
        """`no_slurm` says why Slurm is not to be asked, as its commands are slow to give up."""
        self.config = config
        self.site = site
        self.ports = ports
        self.no_slurm = no_slurm

    def observe_jobs(self, jobs: list[QueuedJob], ids: Collection[int]) -> PartialSnapshot:
        """Returns a snapshot of only the nodesets that these jobs wait for, are on or were on."""
        started = {job.id for job in jobs if job.state != "PENDING"}
        try:
            hosts = [h for j in self.ports.slurm.jobs(started) if j.id in started for h in j.hosts]
        except SlurmError:
            return self.observe()
        records = self._read_cache()[0].records
        last_used = (name for name, record in records.items() if record.last_job.id in ids)
        names = {nodeset_name(self.config.cluster_name, name) for name in (*hosts, *last_used)}
        names.update(partition for job in jobs for partition in job.partitions)
        observed = self.observe(nodesets=nodesets_tied_to(names, self.config))
        return observed if observed.is_self_contained else self.observe()

    def observe(
        self, expected: Iterable[Ref] = (), nodesets: Collection[str] | None = None
    ) -> PartialSnapshot:
        """Returns a snapshot of the cluster, or one as if the config had only those nodesets.

        A TPU that the cache or the caller expects, and that a listing lacks, is read by name.
        """
        kept = (each for each in self.config.nodesets if nodesets is None or each.name in nodesets)
        config = structs.replace(self.config, nodesets=tuple(kept))
        left_out = {n.name for n in self.config.nodesets} - {n.name for n in config.nodesets}
        slices = all_slices(config)

        def is_shown(name: str) -> bool:
            return nodeset_name(config.cluster_name, name) not in left_out

        runtime = self.ports.runtime
        cache_state, no_cache = self._read_cache()
        try:
            paused = self.ports.pauses.read(self.config)
        except StateError as error:
            paused, no_cache = {}, no_cache or str(error)
        records = {name: each for name, each in cache_state.records.items() if is_shown(name)}
        requests = {name: each for name, each in cache_state.requests.items() if is_shown(name)}
        cache_state = structs.replace(cache_state, records=records, requests=requests)
        recorded = {record.tpu.ref for record in records.values() if record.tpu.ref}
        hosts = [host for each in slices.values() for host in each.hosts] if left_out else None
        read_queue: Callable[[], Queue] = partial(self.ports.slurm.queue, hosts)
        with ThreadPoolExecutor(1) as pool:
            if hosts and not self.no_slurm:
                # A long queue takes slurmctld longer to send than Google's client takes to load.
                read_queue = pool.submit(read_queue).result
            cloud = self._read_cloud(cache_state, recorded.union(expected), slices)
            slurm, no_slurm = self._read_slurm(hosts, read_queue)
        shown = {ref: each for ref, each in cloud.slices.items() if is_shown(ref.name)}
        cloud = structs.replace(cloud, slices=shown)
        inventory = take_inventory(cloud, config, self.site.owner)
        cloud = _with_addresses(self.ports, cloud, inventory, cache_state)
        no_cloud = "; ".join(cloud.unreadable_places())
        snapshot = Snapshot(
            now=runtime.now(),
            utc_offset=runtime.utc_offset(),
            config=config,
            slices=slices,
            site=self.site,
            slurm=slurm,
            cloud=cloud,
            cache_state=cache_state,
            policy=Policy(paused=paused),
        )
        causes = {SLURM: no_slurm, CACHE: no_cache, CLOUD: no_cloud}
        return PartialSnapshot(snapshot, {source: why for source, why in causes.items() if why})

    def _get_by_name(self, cloud: CloudSnapshot, refs: Iterable[Ref]) -> CloudSnapshot:
        """Adds these, read by name. A zone in which that fails counts as unreadable."""
        by_slice: dict[str, list[Ref]] = {}
        for ref in sorted(refs):
            by_slice.setdefault(ref.name, []).append(ref)
        ports = self.ports
        cloud, faults = cloud_reads.get_by_name(ports.cloud, ports.runtime, cloud, by_slice)
        unreadable = {r.location: faults[name] for name in faults for r in by_slice[name]}
        return structs.replace(cloud, unreadable=cloud.unreadable | unreadable)

    def _read_cache(self) -> tuple[CacheState, str]:
        now = self.ports.runtime.now()
        blank, path = CacheState(born_at=now), Path(self.config.state_dir, cache.FILE)
        try:
            cache_state = self.ports.cache.read(now)
        except StateError as error:
            return blank, str(error)
        damaged = cache_state == blank and path.exists()
        return (
            cache_state,
            f"{path} is damaged; `slurm-tpu reconcile` rebuilds it" if damaged else "",
        )

    def _read_cloud(
        self, cache_state: CacheState, expected: set[Ref], slices: dict[str, Slice]
    ) -> CloudSnapshot:
        ports, also = self.ports, {ref.location.project_wide for ref in expected}
        cloud = cloud_reads.list_everywhere(
            ports.cloud, ports.runtime, locations_in_use(self.config, cache_state) | also
        )
        cloud = self._get_by_name(cloud, expected.difference(cloud.slices))
        return _with_unlisted_conflicts(ports, cloud, slices, cache_state.records)

    def _read_slurm(
        self, hosts: list[str] | None, read_queue: Callable[[], Queue]
    ) -> tuple[SlurmSnapshot, str]:
        """Returns those nodes, or with None all nodes, and the jobs; or else why it cannot."""
        if self.no_slurm or hosts == []:
            return SlurmSnapshot({}), self.no_slurm
        try:
            return SlurmSnapshot(self.ports.slurm.hosts(hosts), *read_queue()), ""
        except SlurmError as error:
            return SlurmSnapshot({}), str(error)
