"""Which pool a TPU counts against. It goes by the config, so a new pool counts old TPUs."""

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.values.labels import rung_label


def pool_of(config: Config, nodeset: Nodeset | None, rung: str, zone: str) -> str:
    """The pool of a TPU with that rung label, or empty.

    One that has left its ladder, or whose nodeset has left the config, still holds its chips. It
    counts against the pool of the rung that is most like its own.
    """
    if not config.pools or not rung:
        return ""
    alike = [each for each in nodeset.capacity if rung_label(each) == rung] if nodeset else []
    if alike:
        return min(alike, key=lambda each: zone not in each.zones).pool
    others = (each for other in config.nodesets for each in other.capacity if each.pool)
    return next(
        (each.pool for each in others if zone in each.zones and rung_label(each) == rung), ""
    )
