"""What keeps Slurm's accounting from counting money under `slurm.billing`."""

from collections.abc import Iterator

from slurm_tpu.config.model import Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.slurm import version
from slurm_tpu.slurm.conf.findings import ConfFinding, warning_at
from slurm_tpu.slurm.render import guard
from slurm_tpu.slurm.render.nodes import billing_weights, partition_record
from slurm_tpu.slurm.render.target import Target

_WEIGHTS = "TRESBillingWeights"


def billing_refusals(target: Target) -> Iterator[ConfFinding]:
    if not target.config.slurm.billing:
        return
    if target.site.plugins("AccountingStorageType") != ["slurmdbd"]:
        yield ConfFinding(
            "error",
            f"{target.site.path}: slurm.billing needs slurmdbd, or slurmctld would not start",
            "set AccountingStorageType=accounting_storage/slurmdbd, or slurm.billing: false",
        )
    for nodeset in target.nodesets:
        if _WEIGHTS not in partition_record(target, nodeset):
            message = f"slurm.billing knows no price for {nodeset.name}"
            yield ConfFinding("error", message, _give_prices(target, nodeset))


def billing_hazards(target: Target) -> Iterator[ConfFinding]:
    if not target.config.slurm.billing:
        return
    yield from _usage_not_kept(target)
    for nodeset in target.nodesets:
        yield from _nodeset_hazards(target, nodeset)
    yield from _replaced_default(target)
    yield from _site_partitions(target)


def _usage_not_kept(target: Target) -> Iterator[ConfFinding]:
    default = "multifactor" if target.version >= version.MULTIFACTOR_BY_DEFAULT else "basic"
    if (target.site.plugins("PriorityType") or [default]) == ["basic"]:
        yield ConfFinding(
            "warning",
            "under priority/basic Slurm adds up no usage, so fair-share and spend caps do nothing",
            "set PriorityType=priority/multifactor",
        )


def _nodeset_hazards(target: Target, nodeset: Nodeset) -> Iterator[ConfFinding]:
    name, ours = nodeset.name, billing_weights(target.config, nodeset)
    if own := nodeset.partition_conf.get(_WEIGHTS):
        message = f"{name} is billed by its own {_WEIGHTS}={own}, which may not be cents an hour"
        yield ConfFinding("note", message, "remove that from partition_conf to bill by its price")
    elif ours and None in nodeset_prices(target.config, nodeset).values():
        message = f"{name} is billed at {ours}, though capacity with no known price may cost more"
        yield ConfFinding("warning", message, _give_prices(target, nodeset))


def _give_prices(target: Target, nodeset: Nodeset) -> str:
    prices = nodeset_prices(target.config, nodeset)
    unknown = (f"{tier.value}.{region}" for (tier, region), p in prices.items() if p is None)
    keys = ", ".join(f"prices.{nodeset.accelerator.generation}.{key}" for key in unknown)
    return f"set {keys}, in dollars a chip-hour"


def _replaced_default(target: Target) -> Iterator[ConfFinding]:
    if inherited := target.site.defaults("PartitionName").get(_WEIGHTS.lower()):
        message = f"TPU partitions are billed by price, not by your default {_WEIGHTS}={inherited}"
        yield ConfFinding("note", message, "to keep it for one, set it in its partition_conf")


def _site_partitions(target: Target) -> Iterator[ConfFinding]:
    """Warn of the site's partitions of TPU nodes, whose lines we cannot give our weights."""
    nodesets = guard.partition_nodesets(target)
    for line, values in target.site.resolved("PartitionName").items():
        records = (partition_record(target, each) for each in nodesets.get(line.value, ()))
        wanted = sorted({record.get(_WEIGHTS, "") for record in records})
        if wanted and values.get(_WEIGHTS.lower(), "").lower() not in map(str.lower, wanted):
            message = f"the partition {line.value} bills its TPU jobs at other than their price"
            yield warning_at(line, message, f"set {_WEIGHTS}={' or '.join(wanted)} there")
