"""Taking a snapshot, asking no more of Slurm and the cloud than its slices need."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import structs

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core import calls, throttle
from slurm_tpu.core.cloud import EVERY_ZONE, Fault, FaultKind, Ref, Tpu, TpuState
from slurm_tpu.core.fleet import SETTLE
from slurm_tpu.core.hosts import Host, Job
from slurm_tpu.core.memory import READS, Memory, Phase, Record
from slurm_tpu.core.site import Site
from slurm_tpu.core.slices import all_slices
from slurm_tpu.core.snapshot import CloudView, Destroy, Location, Policy, SlurmView, Snapshot
from slurm_tpu.core.view import Inventory, find_strays, take_inventory, units_in_scope
from slurm_tpu.engine import survey
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.ports import Ports
from slurm_tpu.state.folder import StateError

# squeue makes slurmctld send every job it has, so a waiting process asks only now and then.
_JOBS_EVERY = 5
_REPORTS_EVERY = 6.5  # Google allows a TPU ten reads a minute
_REPORTS_AT_ONCE = 64


class Observer:
    def __init__(self, config: Config, site: Site, ports: Ports, journal: Journal) -> None:
        self._config = config
        self._site = site
        self._ports = ports
        self._journal = journal
        self.slices = all_slices(config)
        self._surveyed: set[str] = set()  # projects whose every zone we have listed
        self._seen_at: set[Location] = set()
        self._reports_read: dict[str, float] = {}
        self._last_slurm = SlurmView({})
        self._jobs_read = float("-inf")

    def observe(self, memory: Memory, policy: Policy) -> Snapshot:
        """The cloud first, so that Slurm's word on who wants a TPU is the fresher."""
        ports, scope = self._ports, policy.slices
        self._wait_for_turn(memory)
        records = {n: r for n, r in memory.records.items() if scope is None or n in scope}
        cloud = self._list(memory, scope, records.values())
        inventory = take_inventory(cloud, self._config, self._site.owner)
        hosts = self._hosts_in_scope(inventory, scope, memory)
        cloud = structs.replace(
            cloud,
            operations=survey.read_operations(
                ports.cloud, ports.runtime, _unexplained(records, inventory)
            ),
            reports=survey.read_reports(
                ports.cloud, ports.runtime, self._reports_due(records, cloud)
            ),
        )
        return Snapshot(
            slurm=self._read_slurm(hosts, memory, policy, fresh=scope is None),
            now=ports.runtime.now(),
            utc_offset=ports.runtime.utc_offset(),
            config=self._config,
            slices=self.slices,
            site=self._site,
            cloud=cloud,
            memory=memory,
            policy=policy,
        )

    def look_again(
        self, snapshot: Snapshot, refs: dict[str, list[Ref]]
    ) -> tuple[Snapshot, dict[str, Fault]]:
        """By name, then Slurm once more. Returns, too, the slices that could not be checked."""
        if not refs:
            return snapshot, {}
        ports = self._ports
        cloud, faults = survey.look_by_name(
            ports.cloud, ports.runtime, snapshot.cloud, refs, lambda r: _may_queue(snapshot, r)
        )
        self._mind_rate_limit(faults.values())
        inventory = take_inventory(cloud, self._config, self._site.owner)
        hosts = self._hosts_in_scope(inventory, snapshot.policy.slices, snapshot.memory)
        records = {name: r for name, r in snapshot.memory.records.items() if name in refs}
        unread = [name for name in _unexplained(records, inventory) if name not in cloud.operations]
        operations = cloud.operations | survey.read_operations(ports.cloud, ports.runtime, unread)
        cloud = structs.replace(cloud, operations=operations)
        slurm = self._read_slurm(hosts, snapshot.memory, snapshot.policy, fresh=True)
        return structs.replace(snapshot, cloud=cloud, slurm=slurm), faults

    def _list(
        self, memory: Memory, scope: frozenset[str] | None, records: Iterable[Record]
    ) -> CloudView:
        """Every zone at first, as a TPU may be anywhere. After that, only those in play."""
        nodesets = self._nodesets(scope)
        recorded = [record for record in records if record.ref]
        zones = {(nodeset.project_id, zone) for nodeset in nodesets for zone in nodeset.zones}
        zones |= {(record.ref.project, record.ref.zone) for record in recorded if record.ref}
        projects = {project for project, _ in zones}
        if scope is None or not self._surveyed:
            projects |= {*memory.projects, *(self._config.projects if scope is None else ())}
        wide = projects if scope is None else projects - self._surveyed
        locations = {(project, EVERY_ZONE) for project in wide}
        locations |= {zone for zone in zones | self._seen_at if zone[0] not in wide}
        queues = bool(wide) or any(map(_queues, nodesets)) or any(r.queued for r in recorded)
        ports = self._ports
        cloud = survey.list_locations(ports.cloud, ports.runtime, sorted(locations), queues)
        self._surveyed |= {project for project, zone in cloud.listed if zone == EVERY_ZONE}
        self._mind_rate_limit(cloud.blind.values())
        return cloud

    def _nodesets(self, scope: frozenset[str] | None) -> list[Nodeset]:
        if scope is None:
            return list(self._config.nodesets)
        found = (self.slices[name].nodeset for name in scope if name in self.slices)
        return list({nodeset.name: nodeset for nodeset in found}.values())

    def _hosts_in_scope(
        self, inventory: Inventory, scope: frozenset[str] | None, memory: Memory
    ) -> list[str] | None:
        if scope is None:
            return None
        units = units_in_scope(self.slices, find_strays(inventory, self.slices), scope)
        found = (inventory.ours, inventory.strangers)
        held = (each.ref for name in units for group in found for each in group.get(name, ()))
        self._seen_at |= {(ref.project, ref.zone) for ref in held}
        # While the cache is young, only Slurm can say which other slices count against a limit.
        young = self._ports.runtime.now() < memory.born_at + SETTLE
        rungs = (rung for nodeset in self._nodesets(scope) for rung in nodeset.capacity)
        if young and any(rung.max_slices for rung in rungs):
            return None
        return [host for hosts in units.values() for host in hosts]

    def _read_slurm(
        self, names: list[str] | None, memory: Memory, policy: Policy, fresh: bool
    ) -> SlurmView:
        if isinstance(policy.intent, Destroy) and policy.intent.without_slurm:
            return SlurmView({})
        slurm, now, last = self._ports.slurm, self._ports.runtime.now(), self._last_slurm
        records = [memory.records.get(name, Record()) for name in policy.slices or ()]
        hosts = slurm.hosts(names)
        fresh |= any(r.requeue and (r.phase is not Phase.RELEASING or r.parked) for r in records)
        if fresh or hosts != last.hosts or abs(now - self._jobs_read) >= _JOBS_EVERY:
            jobs = slurm.jobs()
            queue = policy.slices is None or any(r.retry or r.requeue for r in records)
            queue |= any(job.het_leader and not job.finished for job in jobs)
            last = SlurmView(hosts, jobs, slurm.pending() if queue else None)
            self._last_slurm, self._jobs_read = last, now
        if names is not None and (others := _other_components(last.jobs, hosts)):
            return structs.replace(last, hosts=slurm.hosts(others) | hosts)
        return last

    def _reports_due(self, records: dict[str, Record], cloud: CloudView) -> list[Ref]:
        """The TPUs whose hosts are booting, less those that another process reads."""
        now, read = self._ports.runtime.now(), self._reports_read
        booting = {
            name: record.ref
            for name, record in records.items()
            if record.ref and _hosts_boot(record, cloud.tpus.get(record.ref))
            if abs(now - read.get(name, 0)) >= _REPORTS_EVERY
        }
        with suppress(StateError):  # the round reports the folder
            others = self._ports.claims.holders(booting) if booting else {}
            booting = {name: ref for name, ref in booting.items() if name not in others}
        due = sorted(booting, key=lambda name: read.get(name, 0))[:_REPORTS_AT_ONCE]
        read.update(dict.fromkeys(due, now))
        return [booting[name] for name in due]

    def _wait_for_turn(self, memory: Memory) -> None:
        pace, runtime = memory.throttles.get(READS), self._ports.runtime
        if pace and not throttle.allowance(pace, runtime.now()):
            runtime.sleep(max(0, pace.next_at - runtime.now()))

    def _mind_rate_limit(self, faults: Iterable[Fault]) -> None:
        if any(fault.kind is FaultKind.RATE_LIMIT for fault in faults):
            self._journal.slow_down(READS)


def _hosts_boot(record: Record, tpu: Tpu | None) -> bool:
    """A ready TPU counts only once Slurm has its addresses, so that reports never hold those up."""
    if record.phase is not Phase.WAKING or tpu is None:
        return False
    if tpu.state is TpuState.READY:
        return record.ready_at > 0
    return tpu.state in (TpuState.CREATING, TpuState.STARTING) and bool(tpu.addresses)


def _unexplained(records: dict[str, Record], inventory: Inventory) -> list[str]:
    """Operations whose effect the listing does not show. So polling grows only with failures."""
    names = []
    for name, record in records.items():
        call = record.call
        holding = next((h for h in inventory.ours.get(name, ()) if h.ref == record.ref), None)
        if call and call.operation and not calls.shows(call, holding):
            names.append(call.operation)
    return names


def _queues(nodeset: Nodeset) -> bool:
    return any(rung.queued for rung in nodeset.capacity)


def _may_queue(snapshot: Snapshot, ref: Ref) -> bool:
    record, slice_ = snapshot.memory.records.get(ref.name), snapshot.slices.get(ref.name)
    return (
        ref in snapshot.cloud.queues
        or (record is not None and record.queued)
        or (slice_ is not None and _queues(slice_.nodeset))
    )


def _other_components(jobs: Iterable[Job], hosts: dict[str, Host]) -> list[str]:
    """The hosts of heterogeneous jobs, which stand or fall with the slices in scope."""
    parts = [job for job in jobs if job.het_leader and not job.finished]
    return [host for job in parts for host in job.hosts if host not in hosts]
