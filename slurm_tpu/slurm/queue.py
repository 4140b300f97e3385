"""Asking about one job as a user would name it, also while it has no nodes."""

from msgspec import Struct

from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient


class QueuedJob(Struct, frozen=True):
    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str


def find_job(client: SlurmClient, name: str) -> list[QueuedJob]:
    """Every component or task of 17, 17+1 or 17_3. None, if Slurm has forgotten the job."""
    options = ("--all", "--noheader", "--states=all", f"--jobs={name}", "--format=%A %T %P %r")
    try:
        lines = client.run("squeue", *options).splitlines()
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    rows = (line.split(" ", 3) for line in lines)
    return [
        QueuedJob(int(row[0]), row[1], tuple(row[2].split(",")), row[3])
        for row in rows
        if len(row) == 4 and row[0].isdecimal()
    ]
