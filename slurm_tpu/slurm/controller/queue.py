"""Asking about one job as a user would name it, also while it has no nodes."""

from msgspec import Struct

from slurm_tpu.slurm.controller.answers import SlurmError
from slurm_tpu.slurm.controller.client import SlurmClient


class QueuedJob(Struct, frozen=True):
    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]


def find_job(client: SlurmClient, name: str) -> list[QueuedJob]:
    """Every component or task of 17, 17+1 or 17_3. Empty if Slurm has forgotten the job."""
    options = ("--all", "--noheader", "--states=all", f"--jobs={name}", "--format=%A %i %T %P %r")
    try:
        lines = client.run("squeue", *options).splitlines()
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    rows = (line.split(" ", 4) for line in lines)
    jobs = [
        QueuedJob(int(row[0]), row[2], tuple(row[3].split(",")), row[4], row[1])
        for row in rows
        if len(row) == 5 and row[0].isdecimal()
    ]
    jobs.sort(key=lambda job: job.id)
    # Asked for one component, even one that does not exist, squeue answers with all of them.
    return [job for job in jobs if job.name == name or "+" not in name]
