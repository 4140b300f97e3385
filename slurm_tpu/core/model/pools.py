"""Which pool a TPU counts against. It goes by the config, so a new pool counts old TPUs."""

from enum import Enum

from msgspec import Struct

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.labels import entry_label


def pool_of(config: Config, nodeset: Nodeset | None, entry: str, zone: str) -> str:
    """The pool of a TPU with that entry label, or empty.

    One that has left its capacity list, or whose nodeset has left the config, still holds its chips. It
    counts against the pool of the entry that is most like its own.
    """
    if not config.pools or not entry:
        return ""
    alike = [each for each in nodeset.capacity if entry_label(each) == entry] if nodeset else []
    if alike:
        return min(alike, key=lambda each: zone not in each.zones).pool
    others = (each for other in config.nodesets for each in other.capacity if each.pool)
    return next(
        (each.pool for each in others if zone in each.zones and entry_label(each) == entry), ""
    )


# MERGED: The Slurm licenses that stand for a pool's chips, so that jobs wait for them in Slurm's order.

LICENSE_PREFIX = "tpu-pool-"


class License(Struct, frozen=True):
    name: str
    pool: str
    count: int
    nodesets: tuple[Nodeset, ...]  # a job on one of these takes one for each of its chips


def licenses(config: Config) -> list[License]:
    """Those of each pool that is the whole capacity list of a nodeset with dynamic slices."""
    return [each for name in config.pools for each in _of_pool(config, name) if each.nodesets]


def _of_pool(config: Config, pool: str) -> list[License]:
    """A static slice holds its chips with no job, so they are left out of the count.

    Where a nodeset has both kinds of slice, nobody knows at submission which a job will get. Its
    static chips are then counted, and a second license keeps them from the other nodesets.
    """
    members = [each for each in config.nodesets if each.only_pool == pool]
    waking = tuple(each for each in members if each.node_count_dynamic_max)
    holders = (each for each in config.nodesets if each.pool_order[:1] == (pool,))
    count = config.pools[pool].chips - sum(e.static_chips for e in holders if e not in waking)
    first = License(f"{LICENSE_PREFIX}{pool}", pool, max(0, count), waking)
    if not (static := sum(each.static_chips for each in waking)):
        return [first]
    others = tuple(each for each in waking if not each.static_chips)
    return [first, License(f"{LICENSE_PREFIX}{pool}.dynamic", pool, max(0, count - static), others)]


# MERGED: What the line for a pool has decided for one waking slice.


class Chips(Enum):
    """Where the chips are that its job needs."""

    FREE = "free"
    COMING = "coming"  # idle or leaving slices have them, so it waits rather than go elsewhere
    TAKEN = "taken"  # it tries its other entries, and waits only if it has none
    TOO_FEW = "too_few"  # in the whole pool
    BARRED = "barred"  # by max_slices, whatever the pool has


class Turn(Struct, frozen=True):
    chips: Chips
    needed: int  # by all of its job's slices
    making_way: tuple[Host, ...] = ()  # of the idle slices that are to be released for it
    deadlocked: bool = False  # its job has chips that an earlier job waits for, and waits too

    @property
    def passes_on(self) -> bool:
        """Whether it leaves this pool for the next entry."""
        return self.chips not in (Chips.FREE, Chips.COMING)
