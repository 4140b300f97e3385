"""What `keep_warm` will cost, and whether it can be had."""

from collections.abc import Iterator

from slurm_tpu import words
from slurm_tpu.cli.checks.findings import Finding, note
from slurm_tpu.config import hours
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices


def check_warm(config: Config) -> Iterator[Finding]:
    yield from (_cost(config, each) for each in config.nodesets if each.keep_warm.slices)
    for name, pool in config.pools.items():
        members = [each for each in config.nodesets if each.only_pool == name]
        wanted = sum(each.static_chips for each in members) + _most_warm_chips(members)
        if wanted > pool.chips:
            yield note(
                f"pool {name}",
                f"its warm and static slices want {wanted} chips at once, and it has {pool.chips}, "
                "so some will not be kept warm",
                "lower keep_warm, or raise the pool's chips",
            )


def check_warm_start(config: Config, reconciling: bool) -> Iterator[Finding]:
    if not reconciling and any(each.keep_warm.slices for each in config.nodesets):
        yield note(
            "keep_warm",
            "no reconciler is running, so warm slices will not start or end on time",
            "run `slurm-tpu reconcile --watch` as a service",
        )


def _cost(config: Config, nodeset: Nodeset) -> Finding:
    """Returns the cost on each tier, and in each region, that the slices may come from."""
    warm = nodeset.keep_warm
    chips = warm.slices * nodeset.accelerator.chips
    costs = ", or ".join(
        f"{'an unknown price' if price is None else words.dollars(price * chips)} an hour"
        f" on {tier.value} in {region}"
        for (tier, region), price in nodeset_prices(config, nodeset).items()
    )
    held = f"{words.count(warm.slices, 'slice')} awake ({hours.text(warm.during)})"
    return note(nodeset.name, ", for ".join(filter(None, (f"keep_warm holds {held}", costs))))


def _most_warm_chips(nodesets: list[Nodeset]) -> int:
    """The most that are wanted at one time, which is when some nodeset's hours begin."""
    starts = {0, *(start for each in nodesets for start, _ in each.keep_warm.during)}
    return max(sum(_warm_chips(each, start) for each in nodesets) for start in starts)


def _warm_chips(nodeset: Nodeset, since_monday: int) -> int:
    warm = nodeset.keep_warm
    wanted = not warm.during or hours.include(warm.during, since_monday)
    return warm.slices * nodeset.accelerator.chips if wanted else 0
