"""Asking about one job as a user would name it, also while it has no nodes."""

import re
from bisect import bisect_left
from string import digits

from msgspec import Struct

from slurm_tpu.slurm.controller.answers import SlurmError
from slurm_tpu.slurm.controller.client import SlurmClient

_FIELDS = ("JobID", "JobArrayID", "State", "Partition", "Reason")
_MOST_TASKS = 4_000_001  # that Slurm allows
_TASKS = re.compile(r"(?:^|[\[,])([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")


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
        return [job for job in jobs if _share_a_task(tasks, job.name.partition("_")[2])]
    # Asked for one component, even one that does not exist, squeue answers with all of them.
    return [job for job in jobs if job.name == name or "+" not in name]


def _queued_job(row: list[str]) -> QueuedJob:
    number, name, state, partitions, reason = row
    return QueuedJob(int(number), state, tuple(partitions.split(",")), reason, name)


def _share_a_task(asked: str, listed: str) -> bool:
    return any(_overlap(one, other) for one in _ranges(asked) for other in _ranges(listed))


def _overlap(one: range, other: range) -> bool:
    rest = one[bisect_left(one, other.start) :]
    return any(task in other for task in rest[: other.step])


def _ranges(tasks: str) -> list[range]:
    """The indices in 3, [4-9%2] or [1,4-10:2]. A list that squeue has cut short may go on."""
    cut = tasks.startswith("[") and not tasks.endswith("]")
    found = _TASKS.findall(tasks.rstrip(".").rstrip(digits) if cut else tasks)
    ranges = [range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found]
    rest = [range(ranges[-1].start if ranges else 0, _MOST_TASKS)] if cut else []
    return ranges + rest
