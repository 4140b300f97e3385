"""Asking about one job as a user would name it, also while it has no nodes."""

from msgspec import Struct

from slurm_tpu.core.values.array_tasks import share_a_task
from slurm_tpu.slurm.controller.answers import SlurmError
from slurm_tpu.slurm.controller.client import SlurmClient

_FIELDS = ("JobID", "JobArrayID", "State", "Partition", "Reason")


class QueuedJob(Struct, frozen=True):
    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]


def find_job(client: SlurmClient, name: str) -> list[QueuedJob]:
    """Every component or task of 17, 17+1, 17_3 or 17_[4-9]. Empty if Slurm has forgotten it."""
    number, _, tasks = name.partition("_")
    several = tasks.startswith("[")  # which squeue prints, but does not take
    try:
        rows = client.job_rows(number if several else name, _FIELDS)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    jobs = sorted(map(_queued_job, rows), key=lambda job: job.id)
    if several:
        return [job for job in jobs if share_a_task(tasks, job.name.partition("_")[2])]
    # Asked for one component, even one that does not exist, squeue answers with all of them.
    return [job for job in jobs if job.name == name or "+" not in name]


def _queued_job(row: list[str]) -> QueuedJob:
    number, name, state, partitions, reason = row
    return QueuedJob(int(number), state, tuple(partitions.split(",")), reason, name)
