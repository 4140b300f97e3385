"""Choosing one zone for each job that waits on several slices."""

from collections import Counter, defaultdict

from msgspec import structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.values import calls
from slurm_tpu.core.values.cache_state import Phase, SliceRecord, Verb
from slurm_tpu.core.values.cloud import TpuState
from slurm_tpu.core.values.jobs import Job
from slurm_tpu.core.values.slices import Slice
from slurm_tpu.core.values.snapshot import Snapshot
from slurm_tpu.core.values.view import Placement, SliceView

_Member = tuple[Slice, SliceRecord]
_BLANK = SliceRecord()


def place_jobs(views: list[SliceView], fleet: Fleet) -> list[SliceView]:
    """The same views, with `placement` filled in. All of a job's slices share one."""
    placements: dict[int, Placement | None] = {}

    def placed(view: SliceView) -> SliceView:
        if (job := view.waiting_job) is None:
            return view
        if job.group not in placements:
            placements[job.group] = _place(job, fleet)
        return structs.replace(view, placement=placements[job.group])

    return [placed(view) for view in views]


def _place(job: Job, fleet: Fleet) -> Placement | None:
    slices, snapshot = fleet.job_slices.of(job.group), fleet.snapshot
    if len(slices) < 2:
        return None
    members = [(each, _record(each, job, snapshot)) for each in slices]
    by_nodeset = defaultdict(list)
    for slice_ in slices:
        by_nodeset[slice_.nodeset.name].append(slice_.name)
    zones = _zones(members, job.group, fleet)
    return Placement(
        job=job,
        slices={nodeset: frozenset(names) for nodeset, names in by_nodeset.items()},
        zones=zones,
        granted=frozenset(s.name for s, record in members if _granted(record, job.group, snapshot)),
        misplaced=frozenset(s.name for s, r in members if zones and _leaves(r, zones[0], snapshot)),
        too_large=zones == () and _exceeds_every_zone(members, job.group),
    )


def _record(slice_: Slice, job: Job, snapshot: Snapshot) -> SliceRecord:
    """A TPU that is younger than the job's start was made for it, even if the cache was lost."""
    record = snapshot.cache_state.records.get(slice_.name, _BLANK)
    found = snapshot.cloud.slices.get(record.ref) if record.ref else None
    forgotten = not record.woken_for and found and found.created_at >= job.started_at
    return structs.replace(record, woken_for=job.group) if forgotten else record


def _zones(members: list[_Member], group: int, fleet: Fleet) -> tuple[str, ...] | None:
    """The zones that can hold them all: first those that hold most, then in the ladder's order."""
    nodesets = {slice_.nodeset.name: slice_.nodeset for slice_, _ in members}
    common = set.intersection(*(set(nodeset.zones) for nodeset in nodesets.values()))
    if not common:
        return None
    held = [_zone_held(member, fleet) for member in members]
    options = [_options(m, zone, group, fleet) for m, zone in zip(members, held, strict=True)]
    viable = {
        zone
        for zone in common.intersection(*options)
        if all(_has_room(zone, nodeset, members, fleet) for nodeset in nodesets.values())
    }
    counts = Counter(held)
    return tuple(sorted((z for z in options[0] if z in viable), key=lambda zone: -counts[zone]))


def _options(member: _Member, held: str | None, group: int, fleet: Fleet) -> list[str]:
    """The zones that one slice has a TPU in, or could still get one in."""
    slice_, record = member
    if _is_up(record):
        # One that was up before the job came binds nobody. One made for it can no longer move.
        return [held] if held and record.woken_for == group else list(slice_.nodeset.zones)
    refused = {r.place for r in record.refusals} if record.phase is Phase.WAKING else set()
    places = fleet.open_places(slice_.nodeset, slice_.name)
    zones = [place.zone for place in places if place.key not in refused]
    return list(dict.fromkeys([*zones, held] if held else zones))


def _has_room(zone: str, nodeset: Nodeset, members: list[_Member], fleet: Fleet) -> bool:
    """Whether max_slices lets the zone take all of the nodeset's slices that have yet to come."""
    ladder = fleet.ladders[nodeset.name]
    places = [place for place in ladder if place.zone == zone and not fleet.cooldowns.of(place)]
    rooms = [fleet.limits.room(nodeset, place) for place in places]
    if None in rooms:
        return True
    own = (record for slice_, record in members if slice_.nodeset.name == nodeset.name)
    coming = [r for r in own if not _is_up(r) and not (r.ref and r.ref.zone == zone)]
    # One that moves within a rung brings its own room.
    new = [record for record in coming if all(record.rung != place.label for place in places)]
    return len(new) <= sum(room for room in rooms if room and room > 0)


def _exceeds_every_zone(members: list[_Member], group: int) -> bool:
    """Whether no zone's max_slices add up to the slices that have to be made for the job."""
    nodesets = {slice_.nodeset.name: slice_.nodeset for slice_, _ in members}
    new = Counter(s.nodeset.name for s, r in members if not _is_up(r) or r.woken_for == group)

    def allows(zone: str, name: str) -> bool:
        limits = [rung.max_slices for rung in nodesets[name].capacity if zone in rung.zones]
        return None in limits or new[name] <= sum(filter(None, limits))

    zones = {zone for nodeset in nodesets.values() for zone in nodeset.zones}
    return not any(all(allows(zone, name) for name in new) for zone in zones)


def _is_up(record: SliceRecord) -> bool:
    """Whether its hosts have registered, or may at any moment."""
    return record.phase is Phase.RUNNING or (record.phase is Phase.WAKING and record.ready_at > 0)


def _zone_held(member: _Member, fleet: Fleet) -> str | None:
    """Where its TPU is. A create under way where others have just been refused does not count."""
    slice_, record = member
    if record.ref is None:
        return None
    found = fleet.snapshot.cloud.slices.get(record.ref)
    if (found.state if found else record.seen) is TpuState.READY:
        return record.ref.zone
    places = fleet.ladders[slice_.nodeset.name]
    here = (
        place for place in places if (place.label, place.zone) == (record.rung, record.ref.zone)
    )
    return None if any(map(fleet.cooldowns.of, here)) else record.ref.zone


def _leaves(record: SliceRecord, zone: str, snapshot: Snapshot) -> bool:
    """Whether its TPU is in another zone, and will be deleted. One that was stopped stays."""
    if record.phase is not Phase.WAKING or record.ready_at or not record.ref:
        return False
    verb = calls.last_verb(record, snapshot.cloud.slices.get(record.ref))
    return record.ref.zone != zone and verb not in (None, Verb.START)


def _granted(record: SliceRecord, group: int, snapshot: Snapshot) -> bool:
    awake = record.phase in (Phase.WAKING, Phase.RUNNING)
    if record.ref is None or record.woken_for != group or not awake:
        return False
    if record.call is None or record.ready_at or record.registered:
        return record.seen is not None
    return calls.call_failure(record.call, snapshot.cloud, snapshot.now) is None
