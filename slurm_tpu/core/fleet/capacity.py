"""The places on a nodeset's capacity list."""

from msgspec import Struct

from slurm_tpu.config.model import Api, CapacityEntry, Nodeset, Tier
from slurm_tpu.config.resources import region_of
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.cache_state import CacheState, Preemptions, Refusal, SliceRecord
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.core.model.states import Failure
from slurm_tpu.core.model.view import SliceView


class Place(Struct, frozen=True):
    """One zone of one entry."""

    entry: CapacityEntry
    zone: str
    label: str  # the entry's, as TPUs carry it
    key: str  # shared by nodesets that compete for the same capacity


def capacity_list(nodeset: Nodeset) -> list[Place]:
    """Its places, in the order in which they are tried."""
    places = []
    for entry in nodeset.capacity:
        label = labels.entry_label(entry)
        for zone in entry.zones:
            how = f"{label}/queued" if entry.queued else label
            key = f"{nodeset.project_id}/{zone}/{nodeset.accelerator.name}/{how}"
            places.append(Place(entry, zone, label, key))
    return places


# MERGED: The places that are not asked for a while, after a refusal or a run of preemptions.

# A place is cooled down after this many early preemptions, each within so long of the last.
_PREEMPTIONS, _PREEMPTIONS_LIFE = 3, 1800


class Cooldowns:
    def __init__(self, cached: CacheState, now: float) -> None:
        self._now = now
        self.by_place = {key: each for key, each in cached.cooldowns.items() if each.until > now}
        self.preemptions = {
            key: each
            for key, each in cached.preemptions.items()
            if now < each.last_at + _PREEMPTIONS_LIFE
        }
        self.added = False  # in this plan, so after jobs were placed

    def of(self, place: Place) -> Refusal | None:
        return self.by_place.get(place.key)

    def add(self, refusal: Refusal) -> None:
        self.added |= refusal.place not in self.by_place
        self.by_place[refusal.place] = refusal

    def count_preemption(self, key: str, seconds: int) -> Refusal | None:
        """Returns the cool-down of that many seconds, if this preemption has begun one."""
        last = self.preemptions.pop(key, None)
        count = last.count + 1 if last else 1
        if count < _PREEMPTIONS:
            self.preemptions[key] = Preemptions(count, self._now)
            return None
        cause = f"{count} TPUs in a row were preempted soon after they had come up"
        self.add(
            Refusal(key, Fault(FaultKind.STOCKOUT, cause), self._now + seconds, preempted=True)
        )
        return self.by_place[key]

    def end_for(self, released: SliceView, capacity_lists: dict[str, list[Place]]) -> None:
        """Ends those that may have waited for the chips of a TPU that we have just deleted."""
        generation = released.nodeset.accelerator.generation if released.slice else ""
        for nodeset in released.snapshot.config.nodesets if self.by_place else ():
            for place in capacity_lists[nodeset.name]:
                cooldown = self.of(place)
                alike = generation in ("", nodeset.accelerator.generation)
                if cooldown and alike and _frees(released.record, cooldown, place, nodeset):
                    del self.by_place[place.key]


def _frees(record: SliceRecord, cooldown: Refusal, place: Place, nodeset: Nodeset) -> bool:
    """Not a TPU of the very job that was refused, whose next try has to go elsewhere."""
    ref, kind = record.tpu.ref, cooldown.fault.kind
    own = record.failed_by is Failure.CAPACITY or 0 != cooldown.job == record.wake.job
    if ref is None or own or cooldown.preempted or kind not in calls.NO_CAPACITY:
        return False
    if (
        place.entry.kind is Tier.RESERVATION
        and labels.tier_of(record.tpu.entry) == Tier.RESERVATION
    ):
        any_will_do = place.entry.reservation is None or record.tpu.entry == Tier.RESERVATION
        return place.zone == ref.zone and (any_will_do or place.label == record.tpu.entry)
    if place.label != record.tpu.entry or nodeset.project_id != ref.project:
        return False
    if kind is FaultKind.QUOTA and ref.api is Api.COMPUTE:
        return region_of(place.zone) == region_of(ref.zone)
    return place.zone == ref.zone and (kind is FaultKind.QUOTA or not record.failure)
