"""Chooses one zone for each job that is about to start on several slices."""

from collections import Counter, defaultdict

from msgspec import Struct, structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import ROUNDS_PAID_FOR, Phase, SliceRecord
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.slices import Slice
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import Placement, SliceView

_BLANK = SliceRecord()


class _Member(Struct, frozen=True):
    """One of a job's slices."""

    slice: Slice
    record: SliceRecord
    up: bool  # its hosts have registered, or may at any moment, so it cannot move under the job
    zone: str | None  # where it has a TPU, if it is known to have one


def place_jobs(views: list[SliceView], fleet: Fleet) -> list[SliceView]:
    """Fills in `fleet.placements`, and returns the views with their job's placement."""
    placed: dict[str, SliceView] = {}
    tried: set[int] = set()
    slurm = fleet.snapshot.slurm
    drained = (name for name, host in slurm.hosts.items() if host.reason and host.drained)
    maybe_starting = {job.group for job in slurm.jobs if job.waiting}
    maybe_starting.update(job.group for job in slurm.index.on_hosts(drained))
    for view in views if maybe_starting else ():
        if not view.slice or maybe_starting.isdisjoint([job.group for job in view.jobs]):
            continue
        with fleet.guard(view.name):
            job = view.waiting_job or _job_held_back(view) or view.running_job
            if job and job.group not in tried:
                tried.add(job.group)
                fleet.placements[job.group] = _place(job, fleet)
            if job and (placement := fleet.placements.get(job.group)):
                placed[view.name] = structs.replace(view, placement=placement)
    return [placed.get(view.name, view) for view in views]


def _place(job: Job, fleet: Fleet) -> Placement | None:
    """Returns where the job's slices are to be, if it is starting and has several."""
    snapshot = fleet.snapshot
    if not _is_starting(job, snapshot) or len(slices := _slices_of(job, fleet)) < 2:
        return None
    members = [_member(each, job, fleet) for each in slices]
    by_nodeset = defaultdict(list)
    for slice_ in slices:
        by_nodeset[slice_.nodeset.name].append(slice_.name)
    zones = _zones(members, fleet.zone_chosen(job), fleet)
    elsewhere = [m for m in members if zones and m.up and m.zone not in (None, zones[0])]
    set_aside = _to_set_aside(elsewhere, members, job, fleet)
    leaving = (m for m in members if zones and _leaves(m, zones[0]))
    return Placement(
        job=job,
        slices={nodeset: frozenset(names) for nodeset, names in by_nodeset.items()},
        zones=zones,
        granted=frozenset(m.slice.name for m in members if _granted(m.record, job.group, snapshot)),
        misplaced=frozenset(m.slice.name for m in leaving),
        stranded=frozenset(m.slice.name for m in elsewhere),
        set_aside=set_aside,
        awaits_proof=not all(m.up for m in members)
        and any(_is_hard_to_regain(m) for m in elsewhere if m.slice.name not in set_aside),
        split=len({m.zone for m in members if m.up and m.zone}) > 1,
        no_common_zone=not zones and not _have_a_common_zone(members),
        too_large=not zones and _exceeds_every_zone(members),
    )


def _job_held_back(view: SliceView) -> Job | None:
    """Returns the job that a prolog here has drained its host for. An srun has failed by now."""
    return next((j for j in view.jobs if any(h.holds_back(j.group) for h in view.hosts)), None)


def _slices_of(job: Job, fleet: Fleet) -> list[Slice]:
    if not job.finished:
        return fleet.job_slices.of(job.group)
    return fleet.job_slices.held_by(_parts(job, fleet.snapshot))


def _parts(job: Job, snapshot: Snapshot) -> list[Job]:
    if job.finished:
        return [part for part in snapshot.slurm.jobs if part.group == job.group]
    return snapshot.slurm.index.components(job.group)


def _is_starting(job: Job, snapshot: Snapshot) -> bool:
    """Returns whether the job waits for hosts to boot, or a host's prolog has held it back."""
    if job.requeueable and (job.finished or job.state == "COMPLETING"):
        return False
    parts, known = _parts(job, snapshot), snapshot.slurm.hosts
    hosts = (known[name] for part in parts for name in part.hosts if name in known)
    return any(part.waiting for part in parts) or any(h.holds_back(job.group) for h in hosts)


def _member(slice_: Slice, job: Job, fleet: Fleet) -> _Member:
    snapshot = fleet.snapshot
    record = _record(slice_, job, snapshot)
    hosts = [snapshot.slurm.hosts[name] for name in slice_.hosts if name in snapshot.slurm.hosts]
    registered = [host for host in hosts if host.registered]
    if not registered and not (record.phase is Phase.WAKING and record.boot.ready_at):
        return _Member(slice_, record, False, _zone_held(slice_, record, fleet))
    # After a lost cache, the listing or the nodes say where it is.
    listed = [found.ref.zone for found in fleet.inventory.ours.get(slice_.name, ())]
    ref = record.tpu.ref
    zones = [ref.zone] if ref else listed or [host.zone for host in registered]
    return _Member(slice_, record, True, zones[0] or None)


def _record(slice_: Slice, job: Job, snapshot: Snapshot) -> SliceRecord:
    """Returns the slice's record. After a lost cache, a TPU younger than the job is the job's."""
    record = snapshot.cache_state.records.get(slice_.name, _BLANK)
    found = snapshot.cloud.slices.get(record.tpu.ref) if record.tpu.ref else None
    forgotten = not record.wake.job and found and found.created_at >= job.started_at
    wake = structs.replace(record.wake, job=job.group)
    return structs.replace(record, wake=wake) if forgotten else record


def _zones(members: list[_Member], chosen: str, fleet: Fleet) -> tuple[str, ...]:
    """Returns the zones that can hold all of the slices, best first.

    The best moves the fewest static slices, then the fewest that are up, then the fewest TPUs. Next
    comes the one `chosen` after the job's last try. Once a slice is up, only the best will do.
    """
    nodesets = {m.slice.nodeset.name: m.slice.nodeset for m in members}
    options = [_options(member, fleet) for member in members]
    common = set(options[0]).intersection(*options)
    viable = [
        zone
        for zone in options[0]
        if zone in common
        if all(_has_room(zone, nodeset, members, fleet) for nodeset in nodesets.values())
    ]
    static = Counter(m.zone for m in members if m.up and m.slice.static)
    up, held = Counter(m.zone for m in members if m.up), Counter(m.zone for m in members)
    viable.sort(key=lambda zone: (-static[zone], -up[zone], -held[zone], zone != chosen))
    return tuple(viable[:1] if up else viable)


def _options(member: _Member, fleet: Fleet) -> list[str]:
    """Returns the zones that one slice has a TPU in, or could still get one in."""
    slice_, record = member.slice, member.record
    if member.up and member.zone is None:
        return list(slice_.nodeset.zones)
    if member.up and fleet.why_not_create(slice_.nodeset):
        return [member.zone] if member.zone else []
    zones = [place.zone for place in fleet.open_places(slice_.nodeset, slice_.name, record)]
    return list(dict.fromkeys([*zones, member.zone] if member.zone else zones))


def _has_room(zone: str, nodeset: Nodeset, members: list[_Member], fleet: Fleet) -> bool:
    """Returns whether max_slices lets the zone take the job's missing slices of the nodeset."""
    here = (place for place in fleet.capacity_lists[nodeset.name] if place.zone == zone)
    places = [place for place in here if not fleet.cooldowns.of(place)]
    own = (m for m in members if m.slice.nodeset.name == nodeset.name)
    coming = [m.record for m in own if not _is_in(zone, m)]
    # One that moves within an entry brings its own room.
    new = [record for record in coming if all(record.tpu.entry != place.label for place in places)]
    return len(new) <= sum(max(room, 0) for room in fleet.room_by_entry(places).values())


def _is_in(zone: str, member: _Member) -> bool:
    if member.up:
        return member.zone in (None, zone)
    return member.record.tpu.ref is not None and member.record.tpu.ref.zone == zone


def _have_a_common_zone(members: list[_Member]) -> bool:
    first, *others = ({*m.slice.nodeset.zones, m.zone} - {None} for m in members)
    return bool(first.intersection(*others))


def _exceeds_every_zone(members: list[_Member]) -> bool:
    """Returns whether max_slices is too small for the job in every zone, even an empty one."""
    nodesets = {m.slice.nodeset.name: m.slice.nodeset for m in members}
    counts = Counter(m.slice.nodeset.name for m in members)

    def allows(zone: str, name: str) -> bool:
        limits = [entry.max_slices for entry in nodesets[name].capacity if zone in entry.zones]
        return None in limits or counts[name] <= sum(filter(None, limits))

    zones = {zone for nodeset in nodesets.values() for zone in nodeset.zones}
    return not any(all(allows(zone, name) for name in counts) for zone in zones)


def _to_set_aside(
    elsewhere: list[_Member], members: list[_Member], job: Job, fleet: Fleet
) -> frozenset[str]:
    """Returns the static slices in other zones that keep their TPU, as the job can have others.

    A job that keeps coming back to them, as with --nodelist, cannot.
    """
    if fleet.rounds_lost(job) + 1 >= ROUNDS_PAID_FOR:
        return frozenset()
    wanted = Counter(m.slice.nodeset.name for m in members)
    aside = set()
    for slice_ in (m.slice for m in elsewhere if m.slice.static):
        nodeset = slice_.nodeset
        wanted[nodeset.name] += 1
        if wanted[nodeset.name] * nodeset.accelerator.hosts <= nodeset.node_count:
            aside.add(slice_.name)
    return frozenset(aside)


def _is_hard_to_regain(member: _Member) -> bool:
    """Returns whether the TPU is static, or in a zone where the config would not ask again."""
    return member.slice.static or member.zone not in member.slice.nodeset.zones


def _zone_held(slice_: Slice, record: SliceRecord, fleet: Fleet) -> str | None:
    """Returns the zone of the slice's TPU, unless that zone has just refused other creates."""
    tpu = record.tpu
    if tpu.ref is None:
        return None
    found, zone = fleet.snapshot.cloud.slices.get(tpu.ref), tpu.ref.zone
    if (found.state if found else tpu.seen) is TpuState.READY:
        return zone
    places = fleet.capacity_lists[slice_.nodeset.name]
    here = (place for place in places if (place.label, place.zone) == (tpu.entry, zone))
    return None if any(map(fleet.cooldowns.of, here)) else zone


def _leaves(member: _Member, zone: str) -> bool:
    """Returns whether the slice's TPU is coming up in another zone, and will be deleted."""
    record = member.record
    if member.up or record.phase is not Phase.WAKING or not record.tpu.ref:
        return False
    return record.tpu.ref.zone != zone


def _granted(record: SliceRecord, group: int, snapshot: Snapshot) -> bool:
    """Returns whether Google has accepted the create of a TPU for this job."""
    awake = record.phase in (Phase.WAKING, Phase.RUNNING)
    if record.tpu.ref is None or record.wake.job != group or not awake:
        return False
    if record.tpu.call is None or record.boot.ready_at or record.wake.registered:
        return record.tpu.seen is not None
    return calls.call_failure(record.tpu.call, snapshot.cloud, snapshot.now) is None
