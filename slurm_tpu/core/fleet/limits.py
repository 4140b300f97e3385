"""Counting the slices that use each rung, against its max_slices."""

from collections import Counter, defaultdict

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.places import Place
from slurm_tpu.core.values.cache_state import Phase, SliceRecord, Verb
from slurm_tpu.core.values.cloud import Ref, TpuState
from slurm_tpu.core.values.inventory import Inventory
from slurm_tpu.core.values.snapshot import Snapshot

# How long a listing may lag, and a live process take to write its records back to a lost cache.
SETTLE = 5

_Use = tuple[str, str]  # a rung's label, and a zone
_BLANK = SliceRecord()


class Limits:
    """`update` keeps the counts current, so that no question takes longer in a large fleet."""

    def __init__(
        self, snapshot: Snapshot, inventory: Inventory, ladders: dict[str, list[Place]]
    ) -> None:
        self._snapshot = snapshot
        self._inventory = inventory
        self._ladders = ladders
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
        if record.phase is Phase.RELEASING and record.ref and not record.blocked:
            self._releasing[name] = record
        elif record.phase is Phase.ASLEEP:
            self.last_release_at = max(self.last_release_at, record.since)

    def room(self, nodeset: Nodeset, place: Place, name: str = "") -> int | None:
        """How many more slices the rung may hold, leaving the named one out. None: no limit."""
        if place.rung.max_slices is None:
            return None
        # A TPU in a zone that has left the ladder still counts against its kind of rung.
        elsewhere = {p.zone for p in self._ladders[nodeset.name] if p.label == place.label}
        elsewhere -= set(place.rung.zones)
        own = self._uses.get(name, ())
        return place.rung.max_slices - sum(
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

    def releasing_from(self, nodeset: Nodeset, rungs: set[str]) -> bool:
        """Whether one of its TPUs is on its way out of a rung with one of these labels."""
        prefix = self._prefix(nodeset)
        return bool(rungs) and any(
            record.rung in rungs and record.call and not record.call.verb.acquires
            for name, record in self._releasing.items()
            if name.rpartition("-")[0] == prefix and self._uses.get(name)
        )

    def releasing_beside(self, ref: Ref) -> bool:
        """Whether another TPU is on its way out of that zone, and holds its quota until then."""
        return any(
            record.seen and record.ref and record.ref.location == ref.location
            for name, record in self._releasing.items()
            if name != ref.name
        )

    def _uses_of(self, name: str, record: SliceRecord) -> set[_Use]:
        """Where the slice has capacity, or has asked for it."""
        found = self._inventory.ours.get(name, ())
        uses = {(each.rung, each.ref.zone) for each in found if each.state is not TpuState.STOPPED}
        starting = record.call is not None and record.call.verb is Verb.START
        if record.ref and (starting or record.seen is not TpuState.STOPPED):
            uses.add((record.rung, record.ref.zone))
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
