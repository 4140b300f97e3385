"""The capacity list: where to ask next, and what to say when nowhere is left."""

from datetime import datetime, timedelta, timezone
from itertools import groupby, pairwise

from slurm_tpu.config.model import Api
from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import Refusal
from slurm_tpu.core.model.cloud import Fault, FaultKind, Location
from slurm_tpu.core.model.view import SliceView

_LONGEST_BOOT = 900


def place_of(view: SliceView, fleet: Fleet) -> Place | None:
    """Where on today's capacity list the recorded TPU is, if anywhere."""
    record = view.record
    if not view.slice or not record.tpu.ref:
        return None
    return fleet.place_of(view.nodeset, record.tpu.ref, record.tpu.entry, record.tpu.queued)


def queue_time(view: SliceView, place: Place) -> int:
    """Seconds that a request may queue, so that its hosts can still boot before Slurm gives up."""
    timeout = view.timeouts.resume_timeout
    left = view.record.wake.asked_at + timeout - boot_time(timeout) - view.now
    return min(place.entry.max_wait, int(left))


def boot_time(resume_timeout: int) -> int:
    """The part of resume_timeout that is kept for a granted TPU to be created and to boot."""
    return min(resume_timeout // 4, _LONGEST_BOOT)


def own_places(view: SliceView, fleet: Fleet) -> list[Place]:
    """The places that this slice could ask now, in the admin's order."""
    return [place for place in _untried(view, fleet) if _answers(view, place)]


def silent_zones(view: SliceView, fleet: Fleet) -> list[str]:
    """The zones that it would ask, if only they answered."""
    return sorted({place.zone for place in _untried(view, fleet) if not _answers(view, place)})


def total_room(view: SliceView, fleet: Fleet) -> int | None:
    """How many slices the open entries can take, this one included. None: no limit."""
    rooms = {
        p.entry: fleet.limits.room(view.nodeset, p, view.name) for p in own_places(view, fleet)
    }
    return None if None in rooms.values() else sum(filter(None, rooms.values()))


def refusals(view: SliceView, fleet: Fleet) -> dict[str, Refusal]:
    """This wake's refusals and the cool-downs, by place, in the capacity list's order."""
    own = {refusal.place: refusal for refusal in view.record.wake.refusals}
    places = fleet.capacity_lists[view.nodeset.name]
    return {p.key: found for p in places if (found := own.get(p.key) or fleet.cooldowns.of(p))}


def rejection(view: SliceView, fleet: Fleet) -> Fault | None:
    """The first refusal that was for a mistake, rather than for want of capacity."""
    faults = (refusal.fault for refusal in refusals(view, fleet).values())
    return next((fault for fault in faults if fault.kind in calls.REJECTIONS), None)


def _untried(view: SliceView, fleet: Fleet) -> list[Place]:
    refused = refusals(view, fleet)
    barred = _barred(fleet.capacity_lists[view.nodeset.name], refused)
    return [
        place
        for place in fleet.open_places(view.nodeset, view.name)
        if place.key not in refused and place.label not in barred
        if not place.entry.queued or queue_time(view, place) > 0
    ]


def _barred(places: list[Place], refused: dict[str, Refusal]) -> set[str]:
    """The kinds of entry after a rejected one: they may cost more, and would hide the mistake."""
    for index, place in enumerate(places):
        if place.key in refused and refused[place.key].fault.kind in calls.REJECTIONS:
            paid_for = {(p.entry.kind, p.entry.reservation) for p in places[: index + 1]}
            return {p.label for p in places if (p.entry.kind, p.entry.reservation) not in paid_for}
    return set()


def _answers(view: SliceView, place: Place) -> bool:
    return view.snapshot.cloud.knows(Location(view.nodeset.project_id, place.zone, place.entry.api))


def places_for_job(view: SliceView, fleet: Fleet) -> list[Place]:
    """Those of its own places that its job's placement allows, best first."""
    places = own_places(view, fleet)
    if view.placement:
        return [p for zone in view.placement.zones for p in places if p.zone == zone]
    awaited = fleet.zone_awaited(view) if view.waiting_job is None else ""
    return sorted(places, key=lambda place: place.zone != awaited)


def exhausted(view: SliceView, fleet: Fleet) -> str:
    """Words for a capacity list with no place left: no v6e-16 spot in us-east5-a or -b; next try 14:10."""
    places, refused = fleet.capacity_lists[view.nodeset.name], refusals(view, fleet)
    parts = [
        _describe_entry(list(entry_places), refused)
        for entry, entry_places in groupby(places, key=lambda place: place.entry)
        if entry.max_slices != 0
    ]
    name = view.nodeset.accelerator.name
    if not parts:
        return f"no {name}: every capacity entry has max_slices: 0"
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


def _describe_entry(places: list[Place], refused: dict[str, Refusal]) -> str:
    entry = places[0].entry
    tier = f"from reservation {entry.reservation.name}" if entry.reservation else entry.kind.value
    tier += " on Compute Engine" * (entry.api is Api.COMPUTE)
    kinds = {refused[place.key].fault.kind for place in places if place.key in refused}
    zones = sorted(place.zone for place in places if place.key in refused)
    if zones:
        return f"{tier} in {_either(zones)}{' (it is full)' * (FaultKind.RESERVATION in kinds)}"
    if entry.pool and entry.max_slices is None:
        return f"{tier} (pool {entry.pool} has too few chips)"
    if entry.max_slices is None:
        return f"{tier} (no time left to queue)"
    return f"{tier} (max_slices {entry.max_slices} in use)"


def _either(zones: list[str]) -> str:
    words = [zones[0]]
    for before, zone in pairwise(zones):
        region, dash, letter = zone.rpartition("-")
        words.append(dash + letter if before.startswith(region + dash) else zone)
    return " or ".join(words)
