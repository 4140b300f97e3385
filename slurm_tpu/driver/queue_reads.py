"""Reads what else Slurm's scheduler goes by, but only what some job for a TPU depends on."""

import logging

from msgspec import structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.scheduling import Constraints, Preemption, Qos, TpuPartitions
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import Slice
from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.slurm import version
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import Slurm

log = logging.getLogger(__name__)


def with_constraints(
    found: SlurmSnapshot, slurm: Slurm, config: Config, site: Site, slices: dict[str, Slice]
) -> SlurmSnapshot:
    """Returns the snapshot with all that the model of the queue needs. Raises SlurmError."""
    partitions, pending = TpuPartitions(config.cluster_name, site.partitions, slices), found.pending
    waiting = [
        job for job in pending or () if not job.completing
        if any(map(partitions.slices, job.partitions))
    ]  # fmt: skip
    if pending and waiting and site.version < version.SHOWS_EXCLUDED_NODES:
        excluded = slurm.excluded_nodes([job.id for job in waiting])
        pending = tuple(
            structs.replace(job, excluded=excluded[job.id]) if job.id in excluded else job
            for job in pending
        )
    keeps_warm = any(each.keep_warm.slices for each in config.nodesets)
    licensed = any(pools.of_site(job.licenses) for job in waiting)
    has_qoses = site.preemption is not Preemption.NONE and any(job.qos for job in waiting)
    constraints = Constraints(
        reservations=slurm.reservations() if waiting or keeps_warm else (),
        free_licenses=slurm.free_licenses() if licensed else {},
        qoses=_qoses(slurm) if has_qoses else {},
    )
    return structs.replace(found, pending=pending, constraints=constraints)


def _qoses(slurm: Slurm) -> dict[str, Qos]:
    """Returns nothing if slurmdbd does not answer, as that must not stop a pass."""
    try:
        return slurm.qoses()
    except SlurmError as error:
        log.warning("cannot learn what each QOS allows of preemption: %s", error)
        return {}
