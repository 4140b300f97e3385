"""What a slice uses and costs for each hour that its TPU is READY."""

from msgspec import Struct

from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Config, Tier
from slurm_tpu.config.prices import hourly_price

_TIERS = {tier.value: tier for tier in Tier}


class Rate(Struct, frozen=True):
    chips: int
    dollars: float | None  # None: no price is known


class Rates:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._known: dict[tuple[str, str, int], Rate] = {}

    def of(self, accelerator_type: str, tier: str, hosts: int) -> Rate:
        """The rate of a slice, by its type, as its nodeset may have changed or left the config."""
        key = (accelerator_type, tier, hosts)
        if key not in self._known:
            found = accelerators.find(accelerator_type)
            chips = (found or accelerators.unlisted(accelerator_type, hosts)).chips
            kind = _TIERS.get(tier)
            price = hourly_price(self._config, accelerator_type, kind, chips) if kind else None
            self._known[key] = Rate(chips, price)
        return self._known[key]
