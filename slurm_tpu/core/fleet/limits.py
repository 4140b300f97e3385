"""Counting the slices that use each entry, against its max_slices."""

from collections import Counter, defaultdict

from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase, SliceRecord, Verb
from slurm_tpu.core.model.cloud import CloudSlice, Ref, TpuState
from slurm_tpu.core.model.inventory import Inventory, locations_of
from slurm_tpu.core.model.pools import pool_of
from slurm_tpu.core.model.snapshot import Snapshot

# How long a listing may lag, and a live process take to write its records back to a lost cache.
SETTLE = 5

_Use = tuple[str, str]  # an entry's label, and a zone
_BLANK = SliceRecord()


class Limits:
    """`update` keeps the counts current, so that no question takes longer in a large fleet."""

    def __init__(
        self, snapshot: Snapshot, inventory: Inventory, capacity_lists: dict[str, list[Place]]
    ) -> None:
        self._snapshot = snapshot
        self._inventory = inventory
        self._capacity_lists = capacity_lists
        self._uses: dict[str, set[_Use]] = {}  # by slice
        self._counts: dict[str, Counter[_Use]] = defaultdict(Counter)  # by the slices' name prefix
        self._releasing: dict[str, SliceRecord] = {}
        self._without: dict[frozenset[str], set[str]] = {}
        self._unseen: dict[str, frozenset[str]] = {}  # by nodeset
        self.last_release_at = 0.0
        records = snapshot.cache_state.records
        for name in records.keys() | inventory.ours.keys():
            self.update(name, records.get(name, _BLANK))

    def update(self, name: str, record: SliceRecord) -> None:
        uses, before = self._uses_of(name, record), self._uses.get(name, set())
        if uses != before:
            self._uses[name] = uses
            counts = self._counts[name.rpartition("-")[0]]
            counts.subtract(before)
            counts.update(uses)
            for without in (kept for names, kept in self._without.items() if name in names):
                (without.discard if uses else without.add)(name)
        self._releasing.pop(name, None)
        if record.phase is Phase.RELEASING and record.tpu.ref and not record.wait.blocked:
            self._releasing[name] = record
        elif record.phase is Phase.ASLEEP:
            self.last_release_at = max(self.last_release_at, record.since)

    def room(self, nodeset: Nodeset, place: Place, name: str = "") -> int | None:
        """How many more slices the entry may hold, leaving the named one out. None: no limit."""
        if place.entry.max_slices is None:
            return None
        # A TPU in a zone that has left the capacity list still counts against its kind of entry.
        elsewhere = {p.zone for p in self._capacity_lists[nodeset.name] if p.label == place.label}
        elsewhere -= set(place.entry.zones)
        own = self._uses.get(name, ())
        return place.entry.max_slices - sum(
            count - ((label, zone) in own)
            for (label, zone), count in self._counts[self._prefix(nodeset)].items()
            if label == place.label and zone not in elsewhere
        )

    def count_without_tpu(self, names: frozenset[str], assumed: str) -> int:
        """How many of the slices neither have nor have asked for a TPU, `assumed` among them."""
        without = self._without_tpu(names)
        return len(without) + (assumed not in without)

    def unaccounted(self, nodeset: Nodeset, beside: str) -> int:
        """How many other slices may have a TPU that a young cache and a lagging listing lack."""
        if self._snapshot.now >= self._snapshot.cache_state.born_at + SETTLE:
            return 0
        if nodeset.name not in self._unseen:
            self._unseen[nodeset.name] = self._awake_and_not_rechecked(nodeset)
        without = self._without_tpu(self._unseen[nodeset.name])
        return len(without) - (beside in without)

    def releasing_from(self, nodeset: Nodeset, entries: set[str]) -> bool:
        """Whether one of its TPUs is on its way out of an entry with one of these labels."""
        prefix = self._prefix(nodeset)
        return bool(entries) and any(
            record.tpu.entry in entries and record.tpu.call and not record.tpu.call.verb.acquires
            for name, record in self._releasing.items()
            if name.rpartition("-")[0] == prefix and self._uses.get(name)
        )

    def releasing_beside(self, ref: Ref) -> bool:
        """Whether another TPU is on its way out of that zone, and holds its quota until then."""
        return any(
            record.tpu.seen and record.tpu.ref and record.tpu.ref.location == ref.location
            for name, record in self._releasing.items()
            if name != ref.name
        )

    def _uses_of(self, name: str, record: SliceRecord) -> set[_Use]:
        """Where the slice has capacity, or has asked for it."""
        found = self._inventory.ours.get(name, ())
        uses = {(each.entry, each.ref.zone) for each in found if each.state is not TpuState.STOPPED}
        starting = record.tpu.call is not None and record.tpu.call.verb is Verb.START
        if record.tpu.ref and (starting or record.tpu.seen is not TpuState.STOPPED):
            uses.add((record.tpu.entry, record.tpu.ref.zone))
        return uses

    def _without_tpu(self, names: frozenset[str]) -> set[str]:
        if names not in self._without:
            self._without[names] = {name for name in names if not self._uses.get(name)}
        return self._without[names]

    def _awake_and_not_rechecked(self, nodeset: Nodeset) -> frozenset[str]:
        hosts, rechecked = self._snapshot.slurm.hosts, self._snapshot.cloud.rechecked
        return frozenset(
            name
            for name, slice_ in self._snapshot.slices.items()
            if slice_.nodeset.name == nodeset.name and name not in rechecked
            if name not in hosts or not hosts[name].asleep
        )

    def _prefix(self, nodeset: Nodeset) -> str:
        return f"{self._snapshot.config.cluster_name}-{nodeset.name}"


# MERGED: Counting each pool's chips. A TPU counts from when it is asked for until it is gone.


class PoolCounts:
    """`update` keeps the counts current, so that no two slices of one plan get the same chips."""

    def __init__(self, snapshot: Snapshot, inventory: Inventory) -> None:
        self._snapshot = snapshot
        self._inventory = inventory
        self._totals: Counter[str] = Counter()
        self._unseen: dict[str, list[str]] = {}  # by pool
        self.held: dict[str, Counter[str]] = {}  # by slice, then by pool
        records = snapshot.cache_state.records
        for name in records.keys() | inventory.ours.keys() if snapshot.config.pools else ():
            self.update(name, records.get(name, _BLANK))

    def update(self, name: str, record: SliceRecord) -> None:
        self._totals -= self.held.pop(name, Counter())
        if self._snapshot.config.pools and (chips := self._chips_of(name, record)):
            self.held[name] = chips
            self._totals += chips

    def held_by(self, name: str, pool: str) -> int:
        return self.held[name][pool] if name in self.held else 0

    def free(self, pool: str) -> int:
        """Less than 0 where the pool has been made smaller than its TPUs."""
        return self._snapshot.config.pools[pool].chips - self._totals[pool]

    def unaccounted(self, pool: str, beside: str) -> int:
        """The chips that other slices may have, if a lost cache and the listing both lack them."""
        if pool not in self._unseen:
            self._unseen[pool] = [
                name
                for name, slice_ in self._snapshot.slices.items()
                if pool in slice_.nodeset.pool_order and self._may_be_unseen(name)
            ]
        others = (name for name in self._unseen[pool] if name != beside and name not in self.held)
        return sum(self._snapshot.slices[name].nodeset.accelerator.chips for name in others)

    def _may_be_unseen(self, name: str) -> bool:
        snapshot = self._snapshot
        host, record = (
            snapshot.slurm.hosts.get(name),
            snapshot.cache_state.records.get(name, _BLANK),
        )
        if host is None or record.no_other_tpu or name in self._inventory.ours:
            return False
        if name in snapshot.cloud.rechecked:
            return False
        young = snapshot.now < snapshot.cache_state.born_at + SETTLE
        if host.powering_down or record.phase is Phase.RELEASING:
            zones = locations_of(snapshot.slices[name].nodeset)
            return young or not all(map(snapshot.cloud.knows, zones))
        return host.registered or (young and not host.asleep)

    def _chips_of(self, name: str, record: SliceRecord) -> Counter[str]:
        slice_ = self._snapshot.slices.get(name)
        nodeset = slice_.nodeset if slice_ else None
        tpus = (
            {record.tpu.ref: (record.tpu.entry, nodeset.accelerator.chips)}
            if record.tpu.ref and nodeset
            else {}
        )
        tpus |= {
            each.ref: (each.entry, _chips(each)) for each in self._inventory.ours.get(name, ())
        }
        chips: Counter[str] = Counter()
        for ref, (entry, count) in tpus.items():
            if pool := pool_of(self._snapshot.config, nodeset, entry, ref.zone):
                chips[pool] += count or (nodeset.accelerator.chips if nodeset else 0)
        return chips


def _chips(found: CloudSlice) -> int:
    """By its own type, as its nodeset's may have changed. 0 if the cloud does not say yet."""
    name, hosts = found.accelerator_type, labels.host_count(found.labels) or 1
    return (accelerators.find(name) or accelerators.unlisted(name, hosts)).chips if name else 0
