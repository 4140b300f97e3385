"""The capacity ladder: where to ask next, and what to say when nowhere is left."""

from datetime import datetime, timedelta, timezone
from itertools import groupby, pairwise

from slurm_tpu.core import calls
from slurm_tpu.core.cloud import Fault, FaultKind, TpuState
from slurm_tpu.core.fleet import Fleet, Place
from slurm_tpu.core.memory import Phase, Record, Refusal
from slurm_tpu.core.slices import Slice
from slurm_tpu.core.view import View

_LONGEST_BOOT = 900


def queue_time(view: View, place: Place) -> int:
    """A request must not be granted too late for its hosts to boot before Slurm gives up."""
    timeout = view.timeouts.resume_timeout
    left = view.record.asked_at + timeout - boot_time(timeout) - view.now
    return min(place.rung.max_wait, int(left))


def boot_time(resume_timeout: int) -> int:
    """The part of resume_timeout that is kept for a granted TPU to be created and to boot."""
    return min(resume_timeout // 4, _LONGEST_BOOT)


def own_places(view: View, fleet: Fleet) -> list[Place]:
    """In the admin's order, those that this slice could ask now."""
    return [place for place in _untried(view, fleet) if _answers(view, place)]


def silent_zones(view: View, fleet: Fleet) -> list[str]:
    """Those that it would ask, if only they answered."""
    return sorted({place.zone for place in _untried(view, fleet) if not _answers(view, place)})


def total_room(view: View, fleet: Fleet) -> int | None:
    """How many slices the open rungs can take, this one included. None: no limit."""
    rooms = {p.rung: fleet.room(view.nodeset, p, view.name) for p in own_places(view, fleet)}
    return None if None in rooms.values() else sum(filter(None, rooms.values()))


def refusals(view: View, fleet: Fleet) -> dict[str, Refusal]:
    """This wake's and the cool-downs, by place, in the ladder's order."""
    own = {refusal.place: refusal for refusal in view.record.refusals}
    places = fleet.ladder(view.nodeset)
    return {p.key: found for p in places if (found := own.get(p.key) or fleet.cooldown(p))}


def rejection(view: View, fleet: Fleet) -> Fault | None:
    """The first refusal that was for a mistake, rather than for want of capacity."""
    faults = (refusal.fault for refusal in refusals(view, fleet).values())
    return next((fault for fault in faults if fault.kind in calls.REJECTIONS), None)


def _untried(view: View, fleet: Fleet) -> list[Place]:
    refused = refusals(view, fleet)
    barred = _barred(fleet.ladder(view.nodeset), refused)
    return [
        place
        for place in fleet.open_places(view.nodeset, view.name)
        if place.key not in refused and place.label not in barred
        if not place.rung.queued or queue_time(view, place) > 0
    ]


def _barred(places: list[Place], refused: dict[str, Refusal]) -> set[str]:
    """The kinds of rung after a rejected one: they may cost more, and would hide the mistake."""
    for index, place in enumerate(places):
        if place.key in refused and refused[place.key].fault.kind in calls.REJECTIONS:
            return {p.label for p in places[index:]} - {p.label for p in places[: index + 1]}
    return set()


def _answers(view: View, place: Place) -> bool:
    return view.snapshot.cloud.knows(view.nodeset.project_id, place.zone)


def job_zones(view: View, fleet: Fleet) -> list[str] | None:
    """The zones that can hold all of its job's slices, best first. None: any will do."""
    job = next((job for job in view.jobs if job.waiting), None)
    if job is None or len(view.nodeset.zones) == 1:
        return None
    members = fleet.mates(job)
    common = [
        zone
        for zone in members[0].nodeset.zones
        if all(zone in member.nodeset.zones for member in members)
    ]
    if len(members) == 1 or not common:
        return None
    records = {m.name: fleet.records.get(m.name, Record()) for m in members}
    records[view.name] = view.record
    options = [_zones_for(member, records[member.name], job.group, fleet) for member in members]
    held = [_zone_held(member, records[member.name], fleet) for member in members]
    # Every slice must reach the same answer, so ties go by the first one's ladder.
    viable = [zone for zone in options[0] if zone in common and all(zone in o for o in options)]
    return sorted(viable, key=lambda zone: -held.count(zone))


def _zones_for(member: Slice, record: Record, group: int, fleet: Fleet) -> list[str]:
    held = _zone_held(member, record, fleet)
    if record.phase is Phase.RUNNING:
        # One that was up before the job came binds nobody. One made for it can no longer move.
        return [held] if held and record.woken_for == group else list(member.nodeset.zones)
    refused = {r.place for r in record.refusals} if record.phase is Phase.WAKING else set()
    places = fleet.open_places(member.nodeset, member.name)
    zones = [place.zone for place in places if place.key not in refused]
    return list(dict.fromkeys([*zones, held] if held else zones))


def _zone_held(member: Slice, record: Record, fleet: Fleet) -> str | None:
    """A create that is still under way where others have just been refused counts for nothing."""
    if record.ref is None:
        return None
    doomed = record.seen is not TpuState.READY and any(
        fleet.cooldown(place)
        for place in fleet.ladder(member.nodeset)
        if (place.label, place.zone) == (record.rung, record.ref.zone)
    )
    return None if doomed else record.ref.zone


def exhausted(view: View, fleet: Fleet) -> str:
    """For example: no v6e-16 spot in us-east5-a or -b; next try 14:10."""
    places, refused = fleet.ladder(view.nodeset), refusals(view, fleet)
    parts = [
        _describe_rung(list(rung_places), refused)
        for rung, rung_places in groupby(places, key=lambda place: place.rung)
        if rung.max_slices != 0
    ]
    name = view.nodeset.accelerator.name
    if not parts:
        return f"no {name}: every rung has max_slices: 0"
    if refused:
        until = max(view.now, min(refusal.until for refusal in refused.values()))
        zone = timezone(timedelta(seconds=view.snapshot.utc_offset))
        outlook = f"next try {datetime.fromtimestamp(until, zone):%H:%M}"
    else:
        outlook = "next try when a slice is released"
    details = dict.fromkeys(
        refusal.fault.message
        for refusal in refused.values()
        if refusal.fault.kind in (FaultKind.QUOTA, FaultKind.TRANSIENT)
    )
    return "; ".join([f"no {name} {', '.join(parts)}", outlook, *details])


def _describe_rung(places: list[Place], refused: dict[str, Refusal]) -> str:
    rung = places[0].rung
    tier = f"reservation {rung.reservation.name}" if rung.reservation else rung.kind.value
    zones = sorted(place.zone for place in places if place.key in refused)
    if zones:
        return f"{tier} in {_either(zones)}"
    if rung.max_slices is None:
        return f"{tier} (no time left to queue)"
    return f"{tier} (max_slices {rung.max_slices} in use)"


def _either(zones: list[str]) -> str:
    words = [zones[0]]
    for before, zone in pairwise(zones):
        region, dash, letter = zone.rpartition("-")
        words.append(dash + letter if before.startswith(region + dash) else zone)
    return " or ".join(words)
