"""The Slurm licenses that stand for a pool's chips, so that jobs wait for them in Slurm's order."""

from msgspec import Struct

from slurm_tpu.config.model import Config, Nodeset

PREFIX = "tpu-pool-"


class License(Struct, frozen=True):
    name: str
    pool: str
    count: int
    nodesets: tuple[Nodeset, ...]  # a job on one of these takes one for each of its chips


def licenses(config: Config) -> list[License]:
    """Those of each pool that is the whole ladder of a nodeset with dynamic slices."""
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
    first = License(f"{PREFIX}{pool}", pool, max(0, count), waking)
    if not (static := sum(each.static_chips for each in waking)):
        return [first]
    others = tuple(each for each in waking if not each.static_chips)
    return [first, License(f"{PREFIX}{pool}.dynamic", pool, max(0, count - static), others)]
