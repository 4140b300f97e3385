"""What Slurm's accounting charges for a nodeset's jobs, in cents an hour."""

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices


def billing_weights(config: Config, nodeset: Nodeset) -> str | None:
    """TRESBillingWeights at the dearest known price, as a partition has only one.

    Where the gres is missing or is the admin's own count, the weight is a whole host's.
    """
    known = [price for price in nodeset_prices(config, nodeset).values() if price is not None]
    if not known:
        return None
    cents = max(known) * 100
    own_gres = (item.partition(":")[0] for item in nodeset.node_conf.get("Gres", "").split(","))
    if nodeset.tpu_service or "tpu" in own_gres:
        return f"Node={cents * nodeset.accelerator.chips_per_host:.10g}"
    return f"GRES/tpu={cents:.10g}"
