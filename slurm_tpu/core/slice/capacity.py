"""Chooses where a waking slice asks next, and says why when no place is left."""

from datetime import datetime, timedelta, timezone
from itertools import groupby, pairwise

from slurm_tpu.config.model import Api
from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import Refusal
from slurm_tpu.core.model.cloud import Fault, FaultKind, Location
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.step import Step, wait
from slurm_tpu.core.model.view import SliceView

_LONGEST_BOOT = 900


def place_of(view: SliceView, fleet: Fleet) -> Place | None:
    """Returns the place on today's capacity list that the recorded TPU is in, if it is in any."""
    record = view.record
    if not view.slice or not record.tpu.ref:
        return None
    return fleet.place_of(view.nodeset, record.tpu.ref, record.tpu.entry, record.tpu.queued)


def queue_time(view: SliceView, place: Place) -> int:
    """Returns the seconds that a request may queue, and still boot before Slurm gives up."""
    timeout = view.timeouts.resume_timeout
    left = view.record.wake.asked_at + timeout - boot_time(timeout) - view.now
    return min(place.entry.max_wait, int(left))


def boot_time(resume_timeout: int) -> int:
    """Returns the part of resume_timeout that a granted TPU needs to be created and to boot."""
    return min(resume_timeout // 4, _LONGEST_BOOT)


def own_places(view: SliceView, fleet: Fleet) -> list[Place]:
    """Returns the slice's open places whose zone answers, in the admin's order."""
    return [place for place in _in_time(view, fleet) if _answers(view, place)]


def silent_zones(view: SliceView, fleet: Fleet) -> list[str]:
    """Returns the zones that the slice would ask, if only they answered."""
    return sorted({place.zone for place in _in_time(view, fleet) if not _answers(view, place)})


def total_room(view: SliceView, fleet: Fleet) -> float:
    """Returns how many slices max_slices lets the slice's own entries take, with this one."""
    return sum(fleet.room_by_entry(own_places(view, fleet), view.name).values())


def await_count(view: SliceView, fleet: Fleet, place: Place) -> Step | None:
    """Returns a wait, unless the job's zone is chosen and max_slices surely has room."""
    job = view.waiting_job
    if job and job.group not in fleet.placements:
        return wait(view, WaitingOn.ROOM, "no zone could be chosen for its job")
    if not fleet.limits.surely_fits(place.max_slices, 1, view.name):
        return wait(view, WaitingOn.ROOM, "counting the slices that are in use")
    return None


def rejection(view: SliceView, fleet: Fleet) -> Fault | None:
    """Returns the first refusal that was for a mistake, rather than for a lack of capacity."""
    faults = (refusal.fault for refusal in fleet.refusals(view.nodeset, view.record).values())
    return next((fault for fault in faults if fault.kind in calls.REJECTIONS), None)


def places_for_job(view: SliceView, fleet: Fleet) -> list[Place]:
    """Returns those of the slice's own places that its job's placement allows, best first."""
    places = own_places(view, fleet)
    if view.placement:
        return [p for zone in view.placement.zones for p in places if p.zone == zone]
    awaited = fleet.zone_awaited(view) if view.waiting_job is None else ""
    return sorted(places, key=lambda place: place.zone != awaited)


def exhausted(view: SliceView, fleet: Fleet) -> str:
    """Returns why no place is left: no v6e-16 spot in us-east5-a or -b; next try 14:10."""
    places = fleet.capacity_lists[view.nodeset.name]
    refused = fleet.refusals(view.nodeset, view.record)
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


def _in_time(view: SliceView, fleet: Fleet) -> list[Place]:
    """Returns the slice's open places, less those in whose queue it has no time left to wait."""
    places = fleet.open_places(view.nodeset, view.name, view.record)
    return [place for place in places if not place.entry.queued or queue_time(view, place) > 0]


def _answers(view: SliceView, place: Place) -> bool:
    return view.snapshot.cloud.knows(Location(view.nodeset.project_id, place.zone, place.entry.api))


def _describe_entry(places: list[Place], refused: dict[str, Refusal]) -> str:
    entry = places[0].entry
    tier = f"from reservation {entry.reservation.name}" if entry.reservation else entry.kind.value
    if entry.api is Api.COMPUTE:
        tier += " on Compute Engine"
    kinds = {refused[place.key].fault.kind for place in places if place.key in refused}
    zones = sorted(place.zone for place in places if place.key in refused)
    if zones:
        full = " (it is full)" if FaultKind.RESERVATION in kinds else ""
        return f"{tier} in {_either(zones)}{full}"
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
