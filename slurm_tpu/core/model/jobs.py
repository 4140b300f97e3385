"""Jobs and array tasks as Slurm shows them, an index of jobs, and what slices report of them."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import product
from math import inf
from string import digits
from typing import TypeVar

from msgspec import Struct

# Slurm's Reasons for a job that may not start yet, however many slices are free.
_NOT_ITS_TURN = re.compile(
    r"Dependency|JobHeld|JobHold|Assoc|QOS|Max|Account|Invalid|JobArrayTaskLimit"
    r"|Partition(TimeLimit|NodeLimit|CpuLimit|Config|Down|Inactive)|BadConstraints|BurstBuffer"
    r"|Reservation|ReqNodeNotAvail, Reserved for maintenance"
)
_FINISHED = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"  # noqa: SIM905
    " PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED SPECIAL_EXIT REVOKED RESV_DEL_HOLD".split()
)
# Slurm's own delay after a requeue is 120 s. A begin time further off is somebody's wish.
LONGEST_REQUEUE_DELAY = 180
NO_TIME_LIMIT = 300 * 86400  # seconds; Slurm ends a job with no time limit after a year
_MOST_TASKS = 4_000_001  # in one array, as Slurm allows
# squeue lists an array's tasks after the underscore, as 3, [4-9%2] or [1,4-10:2].
_TASK_RANGE = re.compile(r"(?:^|[\[,])([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")


class PendingJob(Struct, frozen=True):
    """A job that is PENDING, or COMPLETING, as a requeued one is before it is pending again."""

    id: int
    partitions: tuple[str, ...]
    priority: int  # 0: held
    eligible_at: float  # 0: not known yet
    reason: str = "None"
    name: str = ""  # as in Job; 17_[4-9] for the tasks of an array that have never started
    completing: bool = False
    het_leader: int = 0
    requeueable: bool = True
    required: Sequence[str] = ()  # --nodelist
    excluded: Sequence[str] = ()
    reservation: str = ""
    licenses: tuple[tuple[str, int], ...] = ()
    comment: str = ""  # AdminComment
    submitted_at: float = 0  # or last requeued
    size: int = 1  # the fewest nodes that it takes
    time_limit: float = inf  # in seconds
    qos: str = ""
    user: str = ""
    one_chip: bool = False  # as in Job

    @property
    def group(self) -> int:
        """Returns the id that all components of a heterogeneous job share."""
        return self.het_leader or self.id

    @property
    def squeue_id(self) -> str:
        return self.name or str(self.id)

    @property
    def awaits_licenses(self) -> bool:
        return self.reason == "Licenses"

    def eligible(self, now: float) -> bool:
        """Returns whether the job waits only for nodes, for licenses and for Slurm's scheduler."""
        barred = self.completing or _NOT_ITS_TURN.match(self.reason)
        return not barred and self.priority > 0 and 0 < self.eligible_at <= now


class QueuedJob(Struct, frozen=True):
    """A job in any state, as `explain` finds it by the id that a user gave."""

    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]
    user: str = ""


class Job(Struct, frozen=True):
    id: int
    state: str  # as squeue spells it
    user: str
    account: str
    hosts: tuple[str, ...]
    started_at: float
    ended_at: float = 0  # its time limit, while it runs
    het_leader: int = 0
    het_size: int = 0
    requeueable: bool = True
    comment: str = ""  # AdminComment
    name: str = ""  # 17_3 for an array's task and 17+1 for a component; otherwise empty
    unopened: tuple[str, ...] = ()  # its input and output files, if one of them stopped its launch
    partition: str = ""
    qos: str = ""
    licenses: tuple[tuple[str, int], ...] = ()
    batch_host: str = ""  # where its script runs, if it is a batch job that is RUNNING
    exit: str = ""  # STATUS:SIGNAL, once it has ended
    one_chip: bool = False  # it has asked for one, which is all that it gets of a shared host

    @property
    def group(self) -> int:
        """Returns the id that all components of a heterogeneous job share."""
        return self.het_leader or self.id

    @property
    def squeue_id(self) -> str:
        return self.name or str(self.id)

    @property
    def array(self) -> int:
        """Returns the id of the array that the job is a task of, or 0."""
        return array_of(self.name)

    @property
    def waiting(self) -> bool:
        """Returns whether the job has its nodes, and waits for them to boot."""
        return self.state == "CONFIGURING"

    @property
    def lost_its_script(self) -> bool:
        """Returns whether --no-kill has left the job RUNNING without the host of its script."""
        return bool(self.batch_host) and self.batch_host not in self.hosts

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED

    @property
    def running(self) -> bool:
        """Returns whether the job may be using its nodes. An unknown state counts, to be safe."""
        return not self.waiting and not self.finished


class News(IntEnum):
    """What a slice's step means for its job, least important first."""

    PROGRESS = 1  # how the slice's wake is coming on
    ENDING = 2  # why the job cannot go on, though this slice has not failed
    SENT_BACK = 3  # the job must not start on these nodes, and is to be requeued or cancelled
    FAILED = 4  # the slice has failed under the job
    HELD = 5  # the job must not be tried again until someone releases it


class JobNews(Struct, frozen=True):
    """A slice's report about its job. The plan's last stage decides what is done about it."""

    kind: News
    job: Job
    text: str


class MayStart(Struct, frozen=True):
    """A slice's report that a job which it lost may start again, after `delay` seconds."""

    group: int
    delay: int


def news_for(jobs: Iterable[Job], kind: News, text: str) -> tuple[JobNews, ...]:
    return tuple(JobNews(kind, job, text) for job in jobs)


class JobIndex:
    """Finds jobs by host and by group, so that no slice has to search them all.

    A group is a job with all of its components. An ordinary job is a group of one.
    """

    def __init__(self, jobs: tuple[Job, ...], pending: tuple[PendingJob, ...]) -> None:
        self._jobs = jobs
        self._pending = pending

    def on_hosts(self, names: Iterable[str]) -> tuple[Job, ...]:
        """Returns the jobs that have, or lately had, any of the hosts."""
        by_host = self._by_host
        found = {job.id: job for name in names if name in by_host for job in by_host[name]}
        return tuple(found.values())

    def tasks_of(self, array: int) -> list[Job]:
        """Returns the array's tasks that have, or lately had, nodes."""
        return self._by_array.get(array, [])

    def group_of(self, job_id: int) -> int:
        return self._groups.get(job_id, job_id)

    def components(self, group: int) -> list[Job]:
        """Returns the job's components that have nodes and have not finished."""
        return self._unfinished.get(group, [])

    def alive(self, group: int) -> bool:
        """Returns whether some component has nodes, and is not about to give them up."""
        return any(job.state != "COMPLETING" for job in self.components(group))

    def pending(self, group: int) -> list[PendingJob]:
        return self._pending_by_group.get(group, [])

    def wholly_pending(self, group: int) -> bool:
        """Returns whether the job is pending, and no component has started or ended for good."""
        return group in self._pending_by_group and group not in self._with_others

    def lost_a_component(self, group: int) -> bool:
        """Returns whether Slurm has failed or requeued a component, not just forgotten one."""
        return group in self._broken

    def finished_a_component(self, group: int) -> bool:
        """Returns whether a component has completed or was cancelled."""
        return group in self._partly_finished

    @cached_property
    def awaited_partitions(self) -> set[str]:
        """Returns the partitions that some job is pending for."""
        return {name for job in self._pending for name in job.partitions}

    @cached_property
    def _by_host(self) -> dict[str, list[Job]]:
        index = defaultdict(list)
        for job in self._jobs:
            for host in job.hosts:
                index[host].append(job)
        return index

    @cached_property
    def _by_array(self) -> dict[int, list[Job]]:
        return _grouped(self._jobs, lambda job: job.array)

    @cached_property
    def _groups(self) -> dict[int, int]:
        """Maps each component to its leader, by number, also if Slurm has forgotten it."""
        sizes = {job.het_leader: job.het_size for job in self._jobs if job.het_leader}
        known = {leader + n: leader for leader, size in sizes.items() for n in range(size)}
        return known | {job.id: job.het_leader for job in self._pending if job.het_leader}

    @cached_property
    def _unfinished(self) -> dict[int, list[Job]]:
        return _grouped((job for job in self._jobs if not job.finished), lambda job: job.group)

    @cached_property
    def _pending_by_group(self) -> dict[int, list[PendingJob]]:
        return _grouped(self._pending, lambda job: job.group)

    @cached_property
    def _with_others(self) -> set[int]:
        pending = {job.id for job in self._pending}
        return {job.group for job in self._jobs if job.id not in pending}

    @cached_property
    def _broken(self) -> set[int]:
        with_nodes = {job.id for job in self._jobs if not job.finished}
        requeued = (job for job in self._pending if not job.completing and job.id not in with_nodes)
        failed = {job.group for job in self._jobs if job.state == "NODE_FAIL"}
        return failed.union(job.group for job in requeued)

    @cached_property
    def _partly_finished(self) -> set[int]:
        return {job.group for job in self._jobs if job.state in ("CANCELLED", "COMPLETED")}


_J = TypeVar("_J", Job, PendingJob)


def _grouped(jobs: Iterable[_J], key: Callable[[_J], int]) -> dict[int, list[_J]]:
    index = defaultdict(list)
    for job in jobs:
        index[key(job)].append(job)
    return index


def array_of(name: str) -> int:
    """Returns the array's id in a job's name such as 17_3, or 0 if it is no array's task."""
    number, underscore, _ = name.partition("_")
    return int(number) if underscore and number.isdecimal() else 0


def share_a_task(one: str, other: str) -> bool:
    """Returns whether two lists of an array's tasks may have a task in common."""
    return any(_overlap(a, b) for a, b in product(_possible_tasks(one), _possible_tasks(other)))


def tasks_before(asked: str, listed: str) -> str:
    """Returns the tasks of `listed` that come before all of `asked`, in the same form, if any."""
    first = min((each.start for each in _named_tasks(asked)), default=0)
    earlier = (each[: bisect_left(each, first)] for each in _named_tasks(listed))
    text = ",".join(map(_spell_tasks, filter(None, earlier)))
    return f"[{text}]" if text else ""


def _is_cut_short(tasks: str) -> bool:
    return tasks.startswith("[") and not tasks.endswith("]")


def _named_tasks(tasks: str) -> list[range]:
    found = _TASK_RANGE.findall(tasks.rstrip(".").rstrip(digits) if _is_cut_short(tasks) else tasks)
    return [range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found]


def _possible_tasks(tasks: str) -> list[range]:
    """Returns the tasks that the list names, and all later ones if squeue has cut it short."""
    ranges = _named_tasks(tasks)
    rest = range(ranges[-1].start if ranges else 0, _MOST_TASKS)
    return [*ranges, rest] if _is_cut_short(tasks) else ranges


def _overlap(one: range, other: range) -> bool:
    rest = one[bisect_left(one, other.start) :]
    return any(task in other for task in rest[: other.step])


def _spell_tasks(tasks: range) -> str:
    if len(tasks) == 1:
        return str(tasks[0])
    return f"{tasks[0]}-{tasks[-1]}" + (f":{tasks.step}" if tasks.step > 1 else "")
