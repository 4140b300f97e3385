"""Counting each pool's chips. A TPU counts from when it is asked for until it is gone."""

from collections import Counter

from slurm_tpu.config import accelerators
from slurm_tpu.core.fleet.limits import SETTLE
from slurm_tpu.core.values import labels, locations
from slurm_tpu.core.values.cache_state import Phase, SliceRecord
from slurm_tpu.core.values.cloud import CloudSlice
from slurm_tpu.core.values.inventory import Inventory
from slurm_tpu.core.values.pools import pool_of
from slurm_tpu.core.values.snapshot import Snapshot

_BLANK = SliceRecord()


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
        if host is None or record.accounted or name in self._inventory.ours:
            return False
        if name in snapshot.cloud.rechecked:
            return False
        young = snapshot.now < snapshot.cache_state.born_at + SETTLE
        if host.powering_down or record.phase is Phase.RELEASING:
            zones = locations.on_ladder(snapshot.slices[name].nodeset)
            return young or not all(map(snapshot.cloud.knows, zones))
        return host.registered or (young and not host.asleep)

    def _chips_of(self, name: str, record: SliceRecord) -> Counter[str]:
        slice_ = self._snapshot.slices.get(name)
        nodeset = slice_.nodeset if slice_ else None
        tpus = (
            {record.ref: (record.rung, nodeset.accelerator.chips)} if record.ref and nodeset else {}
        )
        tpus |= {each.ref: (each.rung, _chips(each)) for each in self._inventory.ours.get(name, ())}
        chips: Counter[str] = Counter()
        for ref, (rung, count) in tpus.items():
            if pool := pool_of(self._snapshot.config, nodeset, rung, ref.zone):
                chips[pool] += count or (nodeset.accelerator.chips if nodeset else 0)
        return chips


def _chips(found: CloudSlice) -> int:
    """By its own type, as its nodeset's may have changed. 0 if the cloud does not say yet."""
    name, hosts = found.accelerator_type, labels.host_count(found.labels) or 1
    return (accelerators.find(name) or accelerators.unlisted(name, hosts)).chips if name else 0
