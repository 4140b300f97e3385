"""Pools: which one a TPU counts against, the licenses for its chips, and a slice's share."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.labels import entry_label

LICENSE_PREFIX = "tpu-pool-"


class License(Struct, frozen=True):
    """A Slurm license that stands for a pool's chips, so that jobs wait in Slurm's queue."""

    name: str
    pool: str
    count: int
    nodesets: tuple[Nodeset, ...]  # a job on one of these takes one license for each of its chips


class Availability(Enum):
    """Whether a pool has the chips that a job needs."""

    FREE = "free"
    BEING_FREED = "being_freed"  # by idle slices, so the job waits rather than go elsewhere
    IN_USE = "in_use"  # the job tries its other entries, and waits only if it has none
    KEPT_FOR_ANOTHER = "kept_for_another"  # the same, but no idle slice makes way for it
    POOL_TOO_SMALL = "pool_too_small"
    OVER_MAX_SLICES = "over_max_slices"  # whatever the pool has


class PoolAnswer(Struct, frozen=True):
    """A pool's answer to one waking slice."""

    chips: Availability
    needed: int  # by all of its job's slices
    to_release: tuple[Host, ...] = ()  # the hosts of the idle slices that make way for it
    deadlocked: bool = False  # its job waits while it has chips that an earlier job waits for

    @property
    def granted(self) -> bool:
        """Returns whether the slice gets its chips here, rather than go on to its next entry."""
        return self.chips in (Availability.FREE, Availability.BEING_FREED)


class PoolUse(Struct, frozen=True):
    """Who has a pool's chips, or is about to. Static slices and their chips are left out."""

    size: int  # that jobs could ever have, while kept and drained slices stay as they are
    pinned: int
    held: Counter[int]  # by the group of each job; under 0, by jobs that were not read
    jobs: dict[int, Job]  # one component of each

    @property
    def available(self) -> int:
        """Returns the chips that are free, or that idle slices would give up."""
        return self.size - self.held.total()


def pool_of(config: Config, nodeset: Nodeset | None, entry: str, zone: str) -> str:
    """Returns the pool of a TPU with that entry label, if it has one under today's config.

    A TPU that has left its capacity list, or whose nodeset has left the config, still holds its
    chips. It counts against the pool of the entry that is most like its own.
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


def licenses(config: Config) -> list[License]:
    """Returns the licenses of each pool that is the whole capacity list of a dynamic nodeset."""
    return [each for name in config.pools for each in _of_pool(config, name) if each.nodesets]


def of_pools(held: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Returns those of a job's licenses that stand for chips."""
    return {name: count for name, count in held if name.startswith(LICENSE_PREFIX)}


def of_site(held: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Returns those of a job's licenses that are the site's own."""
    return {name: count for name, count in held if not name.startswith(LICENSE_PREFIX)}


def _of_pool(config: Config, pool: str) -> list[License]:
    """Returns one pool's licenses. Static slices hold chips with no job, so those are left out.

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
