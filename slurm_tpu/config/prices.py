"""List prices, in US dollars a chip-hour."""

from slurm_tpu.config.accelerators import type_name
from slurm_tpu.config.model import Config, Tier

PRICES_DATE = "2026-10"

# US regions, but for v3, which is priced in Europe. A reservation costs what its contract says.
_LIST_PRICES: dict[str, dict[str, float]] = {
    "v2": {"on_demand": 1.50, "spot": 0.45},
    "v3": {"on_demand": 2.00, "spot": 0.60},
    "v4": {"on_demand": 3.22, "spot": 0.97},
    "v5litepod": {"on_demand": 1.20, "spot": 0.60, "flex_start": 0.60},
    "v5p": {"on_demand": 4.20, "spot": 2.10, "flex_start": 2.10},
    "v6e": {"on_demand": 2.70, "flex_start": 1.35},
    "tpu7x": {"on_demand": 12.00, "flex_start": 6.00},
}


def hourly_price(config: Config, accelerator_type: str, tier: Tier, chips: int) -> float | None:
    """What `chips` of this type cost an hour, or None if no price is listed or configured."""
    generation = type_name(accelerator_type).partition("-")[0]
    prices = _LIST_PRICES.get(generation, {}) | config.prices.get(generation, {})
    price = prices.get(tier.value)
    if price is None and tier is Tier.PREEMPTIBLE:
        price = prices.get(Tier.SPOT.value)
    return None if price is None else round(price * chips, 6)
