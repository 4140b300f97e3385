"""The places on a nodeset's capacity list, and what closes one: a cool-down or a limit."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Api, CapacityEntry, Nodeset, Tier
from slurm_tpu.config.resources import region_of
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.cache_state import Phase, Preemptions, Refusal, SliceRecord, Verb
from slurm_tpu.core.model.cloud import CloudSlice, Fault, FaultKind, Location, Ref, TpuState
from slurm_tpu.core.model.inventory import Inventory, locations_of
from slurm_tpu.core.model.pools import pool_of
from slurm_tpu.core.model.problems import Guard
from slurm_tpu.core.model.slices import Failure, Slice, nodeset_name
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView

# Seconds for which a listing may lack a new TPU. A cache that is younger may lack that TPU too.
LISTING_LAG = 5
# A place is cooled down after this many early preemptions, each within so many seconds of the last.
_PREEMPTIONS, _PREEMPTIONS_LIFE = 3, 1800
_BLANK = SliceRecord()


class Limit(NamedTuple):
    """A cap that slices share: a pool, counted in chips, or an entry's max_slices, in slices."""

    size: int
    pool: str = ""
    nodeset: str = ""  # for max_slices, with the entry's index on its capacity list
    entry: int = 0


class Place(Struct, frozen=True):
    """One zone of one capacity entry."""

    entry: CapacityEntry
    zone: str
    label: str  # the entry's, as TPUs carry it
    key: str  # shared by nodesets that compete for the same capacity
    max_slices: Limit | None = None


def capacity_list(nodeset: Nodeset) -> list[Place]:
    """Returns the nodeset's places, in the order in which they are tried."""
    places = []
    for index, entry in enumerate(nodeset.capacity):
        label, size = labels.entry_label(entry), entry.max_slices
        limit = None if size is None else Limit(size, nodeset=nodeset.name, entry=index)
        how = f"{label}/queued" if entry.queued else label
        for zone in entry.zones:
            key = f"{nodeset.project_id}/{zone}/{nodeset.accelerator.name}/{how}"
            places.append(Place(entry, zone, label, key, limit))
    return places


class Limits:
    """Counts what each slice uses of every limit, from when a TPU is asked for until it is gone.

    `update` keeps the counts current within a plan, so no two slices get the same room, and no
    question takes longer in a large fleet.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        inventory: Inventory,
        capacity_lists: dict[str, list[Place]],
        guard: Guard,
    ) -> None:
        config, records = snapshot.config, snapshot.cache_state.records
        self.pools = {name: Limit(pool.chips, pool=name) for name, pool in config.pools.items()}
        self.last_release_at = 0.0
        self._snapshot = snapshot
        self._inventory = inventory
        self._capacity_lists = capacity_lists
        self._guard = guard
        self._users: dict[Limit, dict[str, int]] = defaultdict(dict)  # how much each slice uses
        self._totals: Counter[Limit] = Counter()
        self._used_by: dict[str, dict[Limit, int]] = {}
        self._active: set[str] = set()  # slices that have or have asked for a TPU that is not off
        self._leaving: dict[Limit | Location, set[str]] = defaultdict(set)
        self._leaves: dict[str, list[Limit | Location]] = {}
        self._without_tpu: dict[frozenset[str], set[str]] = {}  # by the slices asked about
        self._sets_with: dict[str, list[set[str]]] = defaultdict(list)  # the same sets, by slice
        self._uncounted: set[str] = set()  # nodesets that have a slice whose count failed
        for name in records.keys() | inventory.ours.keys():
            self.update(name, records.get(name, _BLANK))

    def update(self, name: str, record: SliceRecord) -> None:
        """Counts the slice as its record now has it. A failure here must not stop a release."""
        with self._guard(name):
            self._count(name, record)
            return
        self.mark_uncounted(name)

    def mark_uncounted(self, name: str) -> None:
        """Stops creates under the limits that this slice may be using: its nodeset's, and pools."""
        self._uncounted.add(self._nodeset_of(name))

    def users(self, limit: Limit) -> dict[str, int]:
        """Returns how much of the limit each slice uses."""
        return self._users[limit]

    def room(self, limit: Limit | None, beside: str = "") -> float:
        """Returns what all slices but `beside` leave of the limit. With no limit it is infinite.

        It is negative where the config has made the limit smaller than what is in use.
        """
        if limit is None:
            return math.inf
        return limit.size - self._totals[limit] + self._users[limit].get(beside, 0)

    def surely_fits(self, limit: Limit | None, amount: int, name: str) -> bool:
        """Returns whether the slice may take `amount`, even if TPUs exist that we cannot see."""
        if limit is None:
            return True
        if limit.nodeset in self._uncounted or (limit.pool and self._uncounted):
            return False
        return amount <= self.room(limit, name) - self._unseen_use(limit, name)

    def count_without_tpu(self, names: frozenset[str], assumed: str) -> int:
        """Returns how many of the slices have not asked for a TPU. `assumed` counts as one."""
        if names not in self._without_tpu:
            self._without_tpu[names] = without = set(names - self._active)
            for name in names:
                self._sets_with[name].append(without)
        without = self._without_tpu[names]
        return len(without) + (assumed not in without)

    def releasing_from(self, limit: Limit) -> bool:
        """Returns whether a TPU that counts against the limit is being stopped or deleted."""
        return bool(self._leaving[limit])

    def releasing_beside(self, ref: Ref) -> bool:
        """Returns whether another TPU is being released in that zone, and still holds quota."""
        return any(name != ref.name for name in self._leaving[ref.location])

    def _count(self, name: str, record: SliceRecord) -> None:
        active = self._active_places(name, record)
        used = self._slices_used(name, active) | self._chips_used(name, record)
        for limit, amount in self._used_by.pop(name, {}).items():
            self._totals[limit] -= amount
            del self._users[limit][name]
        self._used_by[name] = used
        for limit, amount in used.items():
            self._totals[limit] += amount
            self._users[limit][name] = amount
        (self._active.add if active else self._active.discard)(name)
        for without in self._sets_with.get(name, ()):
            (without.discard if active else without.add)(name)
        self._note_release(name, record)

    def _note_release(self, name: str, record: SliceRecord) -> None:
        for left in self._leaves.pop(name, ()):
            self._leaving[left].discard(name)
        tpu = record.tpu
        if record.phase is Phase.ASLEEP:
            self.last_release_at = max(self.last_release_at, record.since)
        elif record.phase is Phase.RELEASING and tpu.ref and not record.wait.blocked:
            leaves: list[Limit | Location] = [tpu.ref.location] if tpu.seen else []
            if tpu.call and not tpu.call.verb.acquires:
                leaves += self._used_by[name]
            self._leaves[name] = leaves
            for left in leaves:
                self._leaving[left].add(name)

    def _active_places(self, name: str, record: SliceRecord) -> set[tuple[str, str]]:
        """Returns the entry label and zone of each TPU of the slice that is not stopped."""
        found, tpu = self._inventory.ours.get(name, ()), record.tpu
        active = {(f.entry, f.ref.zone) for f in found if f.state is not TpuState.STOPPED}
        starting = tpu.call is not None and tpu.call.verb is Verb.START
        if tpu.ref and (starting or tpu.seen is not TpuState.STOPPED):
            active.add((tpu.entry, tpu.ref.zone))
        return active

    def _slices_used(self, name: str, active: set[tuple[str, str]]) -> dict[Limit, int]:
        """Counts TPUs against max_slices.

        A TPU whose zone has left the capacity list counts against every entry of its kind.
        """
        used: dict[Limit, int] = {}
        for label, zone in active:
            places = self._capacity_lists.get(self._nodeset_of(name), ())
            alike = [place for place in places if place.label == label]
            here = [place for place in alike if place.zone == zone] or alike
            for limit in {place.max_slices for place in here if place.max_slices}:
                used[limit] = used.get(limit, 0) + 1
        return used

    def _chips_used(self, name: str, record: SliceRecord) -> dict[Limit, int]:
        """Counts TPUs against pools. A stopped TPU keeps its chips."""
        if not self.pools:
            return {}
        slice_, tpu = self._snapshot.slices.get(name), record.tpu
        nodeset = slice_.nodeset if slice_ else None
        usual = nodeset.accelerator.chips if nodeset else 0
        tpus = {tpu.ref: (tpu.entry, usual)} if tpu.ref and nodeset else {}
        for found in self._inventory.ours.get(name, ()):
            tpus[found.ref] = found.entry, _chips_of(found) or usual
        used: dict[Limit, int] = {}
        for ref, (entry, chips) in tpus.items():
            if chips and (pool := pool_of(self._snapshot.config, nodeset, entry, ref.zone)):
                used[self.pools[pool]] = used.get(self.pools[pool], 0) + chips
        return used

    def _nodeset_of(self, name: str) -> str:
        return nodeset_name(self._snapshot.config.cluster_name, name)

    def _unseen_use(self, limit: Limit, beside: str) -> int:
        """Returns what other slices may be using, if a lost cache and the listing both lack it."""
        total = 0
        for nodeset, names in self._maybe_unseen:
            if nodeset.name == limit.nodeset or (limit.pool and limit.pool in nodeset.pool_order):
                others = self.count_without_tpu(names, beside) - 1
                total += others * (nodeset.accelerator.chips if limit.pool else 1)
        return total

    @cached_property
    def _maybe_unseen(self) -> list[tuple[Nodeset, frozenset[str]]]:
        found = defaultdict(list)
        for slice_ in filter(self._may_have_unseen_tpu, self._snapshot.slices.values()):
            found[slice_.nodeset.name].append(slice_.name)
        nodesets = self._snapshot.config.nodesets
        return [(each, frozenset(found[each.name])) for each in nodesets if each.name in found]

    def _may_have_unseen_tpu(self, slice_: Slice) -> bool:
        snapshot, name = self._snapshot, slice_.name
        host = snapshot.slurm.hosts.get(name)
        record = snapshot.cache_state.records.get(name, _BLANK)
        looked_at = name in self._inventory.ours or name in snapshot.cloud.rechecked
        if host is None or record.no_other_tpu or looked_at:
            return False
        young = snapshot.now < snapshot.cache_state.born_at + LISTING_LAG
        if host.powering_down or record.phase is Phase.RELEASING:
            return young or not all(map(snapshot.cloud.knows, locations_of(slice_.nodeset)))
        return host.registered or (young and not host.asleep)


def _chips_of(found: CloudSlice) -> int:
    """Returns a TPU's chips by its own type, which its nodeset may have left. 0: not known yet."""
    name, hosts = found.accelerator_type, labels.host_count(found.labels) or 1
    return (accelerators.find(name) or accelerators.unlisted(name, hosts)).chips if name else 0


class Cooldowns:
    """Keeps the places that are not asked for a while, after a refusal or a run of preemptions."""

    def __init__(self, snapshot: Snapshot, capacity_lists: dict[str, list[Place]]) -> None:
        cached, now = snapshot.cache_state, snapshot.now
        self.by_place = {key: each for key, each in cached.cooldowns.items() if each.until > now}
        self.preemptions = {
            key: each
            for key, each in cached.preemptions.items()
            if now < each.last_at + _PREEMPTIONS_LIFE
        }
        self.added = False  # in this plan, so after jobs were placed
        self._now = now
        self._places: dict[str, list[tuple[Place, Nodeset]]] = defaultdict(list)  # by key
        for nodeset in snapshot.config.nodesets:
            for place in capacity_lists.get(nodeset.name, ()):
                self._places[place.key].append((place, nodeset))
        # A refusal outlasts its cool-down here, so that the place's room is not taken as known.
        self.last_refusals = {k: e for k, e in cached.last_refusals.items() if k in self._places}

    def of(self, place: Place) -> Refusal | None:
        return self.by_place.get(place.key)

    def add(self, refusal: Refusal) -> None:
        self.added |= refusal.place not in self.by_place
        self.by_place[refusal.place] = self.last_refusals[refusal.place] = refusal

    def count_preemption(self, key: str, seconds: int) -> Refusal | None:
        """Returns the cool-down of that many seconds, if this preemption has begun one."""
        last = self.preemptions.pop(key, None)
        count = last.count + 1 if last else 1
        if count < _PREEMPTIONS:
            self.preemptions[key] = Preemptions(count, self._now)
            return None
        cause = f"{count} TPUs in a row were preempted soon after they had come up"
        fault = Fault(FaultKind.STOCKOUT, cause)
        self.add(Refusal(key, fault, self._now + seconds, preempted=True))
        return self.by_place[key]

    def end_for(self, released: SliceView) -> None:
        """Ends the cool-downs of places that may have lacked the chips of a TPU just deleted."""
        generation = released.nodeset.accelerator.generation if released.slice else ""
        for key, cooldown in list(self.by_place.items()):
            # Nodesets that share a place share its project, zone, type and kind of entry.
            for place, nodeset in self._places[key][:1]:
                alike = generation in ("", nodeset.accelerator.generation)
                if alike and _release_ends(cooldown, released.record, place, nodeset):
                    del self.by_place[key]
                    self.last_refusals.pop(key, None)


def _release_ends(cooldown: Refusal, record: SliceRecord, place: Place, nodeset: Nodeset) -> bool:
    """Returns whether freeing the record's TPU ends the cool-down.

    It does not if the TPU belongs to the job that was refused, because that job's next try must go
    to another zone.
    """
    ref, entry, kind = record.tpu.ref, record.tpu.entry, cooldown.fault.kind
    same_job = cooldown.job != 0 and cooldown.job == record.wake.job
    if same_job or record.failed_by is Failure.CAPACITY:
        return False
    if ref is None or cooldown.preempted or kind not in calls.NO_CAPACITY:
        return False
    if place.entry.kind is Tier.RESERVATION and labels.tier_of(entry) == Tier.RESERVATION:
        any_will_do = place.entry.reservation is None or entry == Tier.RESERVATION
        return place.zone == ref.zone and (any_will_do or place.label == entry)
    if place.label != entry or nodeset.project_id != ref.project:
        return False
    if kind is FaultKind.QUOTA and ref.api is Api.COMPUTE:
        return region_of(place.zone) == region_of(ref.zone)
    return place.zone == ref.zone and (kind is FaultKind.QUOTA or not record.failure)
