"""Google's list prices and the admin's own, in US dollars a chip-hour."""

from slurm_tpu.config.accelerators import type_name
from slurm_tpu.config.model import Config, Nodeset, Tier
from slurm_tpu.config.resources import region_of

PRICES_DATE = "2026-10"

# By generation, or by type where one has its own price. `us` is every region of the United States.
# Spot has no list price, as it changes by the month and differs by region by more than twice.
# A reservation costs what its contract says.
_LIST_PRICES: dict[str, dict[str, dict[str, float]]] = {
    "v2-8": {"on_demand": {"europe-west4": 1.2375, "asia-east1": 1.305}},
    "v2": {"on_demand": {"us": 1.50, "europe-west4": 1.65}},
    "v3-8": {"on_demand": {"europe-west4": 2.20}},
    "v3": {"on_demand": {"europe-west4": 2.00}},
    "v4": {"on_demand": {"us": 3.22}},
    "v5litepod": {
        "on_demand": {"us": 1.20, "europe-west4": 1.56, "asia-southeast1": 1.56},
        "flex_start": {"us": 0.60},
    },
    "v5p": {"on_demand": {"us": 4.20}, "flex_start": {"us": 2.10}},
    "v6e": {"on_demand": {"us": 2.70, "europe-west4": 2.97}, "flex_start": {"us": 1.35}},
    "tpu7x": {"on_demand": {"us": 12.00, "europe-west2": 13.20}, "flex_start": {"us": 6.00}},
}


def chip_price(config: Config, accelerator_type: str, tier: str, zone: str) -> float | None:
    """Returns today's price of a chip-hour in the zone: the admin's, else Google's, else None."""
    name, region = type_name(accelerator_type), region_of(zone)
    generation = name.partition("-")[0]
    for kind in (tier, Tier.SPOT.value) if tier == Tier.PREEMPTIBLE.value else (tier,):
        given = config.prices.get(generation, {}).get(kind)
        if (price := given.get(region) if isinstance(given, dict) else given) is not None:
            return price
    listed = (_LIST_PRICES.get(name) or _LIST_PRICES.get(generation, {})).get(tier, {})
    return listed.get("us" if region.startswith("us-") else region)


def hourly_price(
    config: Config, accelerator_type: str, tier: str, zone: str, chips: int
) -> float | None:
    """Returns what `chips` of this type cost an hour in the zone, or None if that is not known."""
    price = chip_price(config, accelerator_type, tier, zone)
    return None if price is None else round(price * chips, 6)


def nodeset_prices(config: Config, nodeset: Nodeset) -> dict[tuple[Tier, str], float | None]:
    """Returns the price of a chip-hour for each tier and region that the nodeset may get a TPU in.

    Capacity entries that are switched off count only if all are.
    """
    entries = nodeset.active_capacity or nodeset.capacity
    name = nodeset.accelerator.name
    return {
        (entry.kind, region_of(zone)): chip_price(config, name, entry.kind.value, zone)
        for entry in entries
        for zone in entry.zones
    }
