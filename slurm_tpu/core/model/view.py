"""One slice, as Slurm, the cloud and the cache each see it."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from msgspec import Struct, structs

from slurm_tpu.config.model import Nodeset, Timeouts
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase, Request, Run, SliceRecord, Wait
from slurm_tpu.core.model.chips import CURRENT_FOR, ChipsNow, Reading
from slurm_tpu.core.model.cloud import CloudSlice, Deletion, Fault, Ref, TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.inventory import (
    Inventory,
    find_unconfigured,
    host_names_of,
    refs_of,
    units_in_scope,
    was_made_for,
)
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.problems import Guard
from slurm_tpu.core.model.slices import Slice, WaitingOn
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.worker.protocol import find_runs_at_notice

_BLANK = SliceRecord()


class Placement(Struct, frozen=True):
    """What the fleet has decided for a job that is about to start on several slices."""

    job: Job
    slices: dict[str, frozenset[str]]  # by nodeset
    zones: tuple[str, ...]  # the zones that can hold all of the slices, best first
    granted: frozenset[str]  # the slices that Google has given a TPU for this job
    misplaced: frozenset[str] = frozenset()  # slices that have yet to leave another zone
    stranded: frozenset[str] = frozenset()  # slices that are up in another zone
    set_aside: frozenset[str] = frozenset()  # stranded slices that keep their TPU, drained
    awaits_proof: bool = False  # stranded slices stay until the others are up in the zone
    split: bool = False  # the slices that are up are in different zones
    no_common_zone: bool = False  # in its nodesets' capacity lists
    too_large: bool = False  # for any one zone under max_slices, even with no other job there

    @property
    def why_impossible(self) -> str:
        """Why the job can never start in one zone, if `no_common_zone` or `too_large` is set."""
        if self.no_common_zone:
            return f"a job's slices must share a zone, and {', '.join(self.slices)} have none"
        return "max_slices lets no one zone have all of the job's slices"


class SliceView(Struct, frozen=True):
    snapshot: Snapshot
    name: str
    host_names: tuple[str, ...]
    slice: Slice | None  # None: a TPU of ours that the config has no slice for
    hosts: tuple[Host, ...]  # the hosts that Slurm has a node for
    jobs: tuple[Job, ...]  # including those that have lately finished
    cloud_slice: CloudSlice | None
    duplicates: tuple[CloudSlice, ...]
    foreign: tuple[CloudSlice, ...]  # other owners' TPUs that have the slice's name
    record: SliceRecord
    request: Request | None  # not yet acted on

    # The fleet's decisions.
    placement: Placement | None = None
    rollout: str = ""  # where its nodeset's rollout stands, if its TPU is due to be replaced
    may_replace: bool = False  # the rollout allows its TPU to be replaced now
    warm: bool | None = None  # whether it is to be held awake; None: this plan has not decided
    earlier_free: bool | None = None  # whether an earlier capacity entry is known to have room
    fails_back: str = ""  # why it is released once it is idle, for its work to go to that entry

    @property
    def now(self) -> float:
        return self.snapshot.now

    @property
    def nodeset(self) -> Nodeset:
        assert self.slice, "an unconfigured TPU has no nodeset"
        return self.slice.nodeset

    @property
    def static(self) -> bool:
        return self.slice is not None and self.slice.static

    @property
    def paused(self) -> bool:
        return self.nodeset.name in self.snapshot.policy.paused

    @property
    def tpu(self) -> CloudSlice:
        """The slice's TPU, for the steps that are only reached while it has one."""
        assert self.cloud_slice, "the slice has no TPU"
        return self.cloud_slice

    @property
    def timeouts(self) -> Timeouts:
        return self.nodeset.timeouts if self.slice else self.snapshot.config.timeouts

    @property
    def state(self) -> TpuState | None:
        return self.cloud_slice.state if self.cloud_slice else None

    @property
    def live(self) -> bool:
        return self.cloud_slice is not None and self.cloud_slice.live

    @property
    def in_slurm(self) -> bool:
        """Whether Slurm has a node for each of the slice's hosts."""
        return len(self.hosts) == len(self.host_names)

    @property
    def active_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    @property
    def waiting_job(self) -> Job | None:
        return next((job for job in self.jobs if job.waiting), None)

    @property
    def running_job(self) -> Job | None:
        return next((job for job in self.jobs if job.running), None)

    @property
    def running_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.running]

    @property
    def is_shared(self) -> bool:
        return self.slice is not None and self.slice.nodeset.share_hosts

    @property
    def sharing_jobs(self) -> list[int]:
        """The jobs that a shared host runs, boots for, or has just lost to a requeue."""
        if not self.is_shared:
            return []
        runs, requeued = (run.id for run in self.record.runs), self.record.last_job.requeued
        return sorted({*runs, *requeued, *(job.id for job in self.active_jobs)})

    @property
    def has_long_job(self) -> bool:
        """Whether a job with one chip has run three times as long as is usual on this host.

        A drain would then leave the other chips idle for longer than anyone can tell.
        """
        since = self.now - 3 * self.record.tpu.usual_run
        return any(self.has_one_chip(job) and job.started_at < since for job in self.active_jobs)

    def has_one_chip(self, job: Job) -> bool:
        return job.one_chip and self.is_shared

    def reading(self, job: Job) -> Reading | None:
        """Returns what the hosts last said of the job's chips, if they have spoken of this run."""
        found = self.snapshot.readings.get(self.name, {}).get(job.id)
        return found if found and found.at >= job.started_at else None

    def chips_now(self, job: Job) -> ChipsNow | None:
        found = self.reading(job)
        return found.now if found and abs(self.now - found.at) < CURRENT_FOR else None

    @property
    def occupied(self) -> bool:
        """Whether Slurm shows a job on a host that has booted."""
        return self.running_job is not None or any(
            host.allocated and host.registered for host in self.hosts
        )

    @property
    def wanted(self) -> bool:
        """Whether a job is on the slice, or waits for it to boot."""
        return bool(self.active_jobs) or any(host.allocated for host in self.hosts)

    @property
    def has_preemption_notice(self) -> bool:
        return any(host.has_preemption_notice for host in self.hosts)

    @property
    def jobs_at_notice(self) -> list[Job]:
        """The jobs that were running when Google gave notice, as the slice's Reason names them."""
        found = (find_runs_at_notice(h.reason) for h in self.hosts if h.has_preemption_notice)
        runs = next(filter(None, found), ())
        return [
            Job(job, "RUNNING", user, account, (), start, one_chip=len(runs) > 1)
            for job, start, user, account in runs
        ]

    @property
    def kept_until(self) -> float:
        """When the slice's keep ends or ended, or 0. An admin's `state=resume` lifts a keep too."""
        ends = (h.kept_until for h in self.hosts if h.kept_until and not h.reason_is_spent)
        return max(ends, default=0)

    @property
    def kept(self) -> bool:
        """Whether an admin wants the slice's TPU left up, and there may be such a TPU."""
        return self.now < self.kept_until and (self.live or not self.known)

    @property
    def refs(self) -> list[Ref]:
        """Every place where the slice's TPU could be."""
        refs = [found.ref for found in (self.cloud_slice, *self.duplicates) if found]
        if self.record.tpu.ref:
            refs.append(self.record.tpu.ref)
        if self.slice:
            refs += refs_of(self.nodeset, self.name)
        return list(dict.fromkeys(refs))

    @property
    def awaits_adoption(self) -> bool:
        """Whether the TPU that we made for the slice exists, under labels that are not ours now."""
        return not self.cloud_slice and any(was_made_for(self.record, f) for f in self.foreign)

    @property
    def known(self) -> bool:
        """Whether we see the slice's TPU, or know that it has none."""
        if self.awaits_adoption:
            return False
        cloud, found = self.snapshot.cloud, self.cloud_slice
        own = found.ref if found else self.record.tpu.ref
        if own and (found or self.record.no_other_tpu):
            return cloud.knows(own.location)
        # One silent zone must not stop a slice that we know to have nothing there.
        enough = any if self.record.no_other_tpu and self.slice else all
        return enough(cloud.knows(ref.location) for ref in self.refs)

    @property
    def read_fault(self) -> Fault | None:
        for ref in self.refs:
            if fault := self.snapshot.cloud.fault_at(ref.location):
                return Fault(fault.kind, f"{ref.zone}: {fault.message}")
        return None

    def with_record(self, **changes: Any) -> "SliceView":
        """Returns the view with those fields of its record changed."""
        return structs.replace(self, record=structs.replace(self.record, **changes))

    def with_tpu(self, **changes: Any) -> "SliceView":
        return self.with_record(tpu=structs.replace(self.record.tpu, **changes))

    def with_wake(self, **changes: Any) -> "SliceView":
        return self.with_record(wake=structs.replace(self.record.wake, **changes))

    def with_boot(self, **changes: Any) -> "SliceView":
        return self.with_record(boot=structs.replace(self.record.boot, **changes))

    def with_last_job(self, **changes: Any) -> "SliceView":
        return self.with_record(last_job=structs.replace(self.record.last_job, **changes))

    def charging(self, job: Job | Run) -> "SliceView":
        """Returns the view with that job as the one that its events name."""
        return self.with_last_job(id=job.id, name=job.name, user=job.user, account=job.account)

    def with_wait(self, on: WaitingOn | None, text: str = "", blocked: bool = False) -> "SliceView":
        return self.with_record(wait=Wait(on, text, blocked))

    def entering(self, phase: Phase) -> "SliceView":
        """Returns the view at the start of a phase, with no wait left from the last one."""
        return self.with_record(phase=phase, since=self.now, wait=Wait(), orphaned_since=0)


def build_views(
    snapshot: Snapshot, inventory: Inventory, guard: Guard = nullcontext
) -> list[SliceView]:
    """Returns a view of each slice in scope, and of each TPU or record that has no slice."""
    unconfigured = find_unconfigured(inventory, snapshot.slices, guard)
    units = units_in_scope(snapshot.slices, unconfigured, snapshot.policy.slices)
    for name in _only_in_cache(snapshot):
        units.setdefault(name, (name,))
        unconfigured.setdefault(name, (name,))
    views = []
    for name, hosts in units.items():
        with guard(name):
            views.append(_view(snapshot, inventory, name, hosts, name not in unconfigured))
    return views


def view_of_foreign(snapshot: Snapshot, found: CloudSlice) -> SliceView:
    """Returns a view of another owner's TPU, as if it were an unconfigured TPU of ours."""
    name = found.ref.name
    count = labels.host_count(found.labels)
    hosts = host_names_of(found, count) if labels.is_node_name(name) else (name,)
    return _view(snapshot, Inventory({name: [found]}, {}), name, hosts, configured=False)


def serves(found: CloudSlice, hosts: Iterable[Host]) -> bool:
    """Returns whether Slurm sends these hosts' work to this TPU."""
    return found.live and any(host.address in found.addresses for host in hosts)


def _only_in_cache(snapshot: Snapshot) -> list[str]:
    cached, scope = snapshot.cache_state, snapshot.policy.slices
    names = (cached.records.keys() | cached.requests.keys()) - snapshot.slices.keys()
    return sorted(names if scope is None else names & scope)


def _view(
    snapshot: Snapshot,
    inventory: Inventory,
    name: str,
    host_names: tuple[str, ...],
    configured: bool,
) -> SliceView:
    known = snapshot.slurm.hosts
    hosts = tuple(known[host] for host in host_names if host in known)
    record = snapshot.cache_state.records.get(name, _BLANK)
    request = snapshot.cache_state.requests.get(name)
    found = inventory.ours.get(name, [])
    if len(found) > 1:
        found = sorted(found, key=lambda each: _rank(each, hosts, record))
    return SliceView(
        snapshot=snapshot,
        name=name,
        host_names=host_names,
        slice=snapshot.slices[name] if configured else None,
        hosts=hosts,
        jobs=snapshot.slurm.index.on_hosts(host_names),
        cloud_slice=_with_our_delete(found[0], record) if found else None,
        duplicates=tuple(found[1:]),
        foreign=tuple(inventory.foreign.get(name, ())),
        record=record,
        request=request if request and request.at > record.last_request_at else None,
    )


def _with_our_delete(found: CloudSlice, record: SliceRecord) -> CloudSlice:
    """Returns the TPU as DELETING if it shuts down because we asked. An API may not say why."""
    asked = (
        record.tpu.call is not None and record.tpu.call.verb.deletes and record.tpu.ref == found.ref
    )
    if asked and found.deletion is Deletion.UNDER_WAY and found.live:
        return structs.replace(found, state=TpuState.DELETING)
    return found


def _rank(found: CloudSlice, hosts: tuple[Host, ...], record: SliceRecord) -> tuple[object, ...]:
    """Returns a key that sorts the slice's own TPU first among several of one name."""
    return not serves(found, hosts), not found.live, found.ref != record.tpu.ref, found.ref
