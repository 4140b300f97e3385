"""The capacity ladder: where to ask next, and what to say when nowhere is left."""

from datetime import datetime, timedelta, timezone
from itertools import groupby, pairwise

from slurm_tpu.config.model import Api
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.places import Place
from slurm_tpu.core.values import calls
from slurm_tpu.core.values.cache_state import Refusal
from slurm_tpu.core.values.cloud import Fault, FaultKind, Location
from slurm_tpu.core.values.view import SliceView

_LONGEST_BOOT = 900


def place_of(view: SliceView, fleet: Fleet) -> Place | None:
    """Where on today's ladder the recorded TPU is, if anywhere."""
    record = view.record
    if not view.slice or not record.ref:
        return None
    return fleet.place_of(view.nodeset, record.ref, record.rung, record.queued)


def queue_time(view: SliceView, place: Place) -> int:
    """Seconds that a request may queue, so that its hosts can still boot before Slurm gives up."""
    timeout = view.timeouts.resume_timeout
    left = view.record.asked_at + timeout - boot_time(timeout) - view.now
    return min(place.rung.max_wait, int(left))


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
    """How many slices the open rungs can take, this one included. None: no limit."""
    rooms = {p.rung: fleet.limits.room(view.nodeset, p, view.name) for p in own_places(view, fleet)}
    return None if None in rooms.values() else sum(filter(None, rooms.values()))


def refusals(view: SliceView, fleet: Fleet) -> dict[str, Refusal]:
    """This wake's refusals and the cool-downs, by place, in the ladder's order."""
    own = {refusal.place: refusal for refusal in view.record.refusals}
    places = fleet.ladders[view.nodeset.name]
    return {p.key: found for p in places if (found := own.get(p.key) or fleet.cooldowns.of(p))}


def rejection(view: SliceView, fleet: Fleet) -> Fault | None:
    """The first refusal that was for a mistake, rather than for want of capacity."""
    faults = (refusal.fault for refusal in refusals(view, fleet).values())
    return next((fault for fault in faults if fault.kind in calls.REJECTIONS), None)


def _untried(view: SliceView, fleet: Fleet) -> list[Place]:
    refused = refusals(view, fleet)
    barred = _barred(fleet.ladders[view.nodeset.name], refused)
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
            paid_for = {(p.rung.kind, p.rung.reservation) for p in places[: index + 1]}
            return {p.label for p in places if (p.rung.kind, p.rung.reservation) not in paid_for}
    return set()


def _answers(view: SliceView, place: Place) -> bool:
    return view.snapshot.cloud.knows(Location(view.nodeset.project_id, place.zone, place.rung.api))


def places_for_job(view: SliceView, fleet: Fleet) -> list[Place]:
    """Those of its own places that its job's placement allows, best first."""
    places = own_places(view, fleet)
    if view.placement:
        return [p for zone in view.placement.zones for p in places if p.zone == zone]
    awaited = fleet.zone_awaited(view) if view.waiting_job is None else ""
    return sorted(places, key=lambda place: place.zone != awaited)


def exhausted(view: SliceView, fleet: Fleet) -> str:
    """Words for a ladder with no place left: no v6e-16 spot in us-east5-a or -b; next try 14:10."""
    places, refused = fleet.ladders[view.nodeset.name], refusals(view, fleet)
    parts = [
        _describe_rung(list(rung_places), refused)
        for rung, rung_places in groupby(places, key=lambda place: place.rung)
        if rung.max_slices != 0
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


def _describe_rung(places: list[Place], refused: dict[str, Refusal]) -> str:
    rung = places[0].rung
    tier = f"from reservation {rung.reservation.name}" if rung.reservation else rung.kind.value
    tier += " on Compute Engine" * (rung.api is Api.COMPUTE)
    kinds = {refused[place.key].fault.kind for place in places if place.key in refused}
    zones = sorted(place.zone for place in places if place.key in refused)
    if zones:
        return f"{tier} in {_either(zones)}{' (it is full)' * (FaultKind.RESERVATION in kinds)}"
    if rung.pool and rung.max_slices is None:
        return f"{tier} (pool {rung.pool} has too few chips)"
    if rung.max_slices is None:
        return f"{tier} (no time left to queue)"
    return f"{tier} (max_slices {rung.max_slices} in use)"


def _either(zones: list[str]) -> str:
    words = [zones[0]]
    for before, zone in pairwise(zones):
        region, dash, letter = zone.rpartition("-")
        words.append(dash + letter if before.startswith(region + dash) else zone)
    return " or ".join(words)
