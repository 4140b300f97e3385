"""Finds the jobs that use none of their chips. Under `idle_jobs` it warns, and then cancels them.

A job counts as idle only while every chip of every host is unopened or idle. A warning or a
cancellation rests on a reading that the hosts have given in the same round.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.jobs.comments import may_replace
from slurm_tpu.core.model.actions import ChangeJob, JobChange, JobDecision
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.chips import Reading
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import our_reason
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.step import event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.whole_job import change_whole
from slurm_tpu.words import duration
from slurm_tpu.worker.protocol import PREFIX

NAMED_AFTER = 1800  # seconds
_FRESH = 10  # seconds; the readings of a second read are no older, even if some hosts were slow
_WARNING = our_reason("idle:")
_NO_LONGER = our_reason("the job no longer counts as idle")


class Allocation(Struct, frozen=True):
    """A running job with all of its slices."""

    parts: list[Job]  # its components
    runs: list[tuple[SliceView, Job]]  # each slice, with the component that it runs
    unused_for: float  # seconds, as last read; 0 if any slice's chips were in use or unknown
    cancel_after: int  # 0 if it is exempt, or some nodeset of it has no `idle_jobs`

    @property
    def job(self) -> Job:
        return min(self.parts, key=lambda part: part.id)

    @property
    def views(self) -> list[SliceView]:
        return [view for view, _ in self.runs]

    @property
    def is_idle(self) -> bool:
        """Whether it has been unused for long enough to be named."""
        long_enough = self.unused_for >= min(NAMED_AFTER, self.cancel_after / 2 or NAMED_AFTER)
        return long_enough and all(view.chips_now(job) for view, job in self.runs)

    @property
    def readings(self) -> list[Reading]:
        return list(filter(None, (view.reading(job) for view, job in self.runs)))

    @property
    def unused_since(self) -> float:
        return min(reading.at for reading in self.readings) - self.unused_for

    def cancel_at(self, warned_at: float) -> float:
        """Returns when the job is cancelled if it stays idle. A late warning puts that off."""
        return max(self.unused_since + self.cancel_after, warned_at + self.cancel_after / 2)


class Review(Struct, frozen=True):
    decisions: list[JobDecision]
    warned_at: dict[int, float]  # for the cache
    to_read: list[SliceView]  # whose hosts must be asked before anything is decided


def allocations(views: Iterable[SliceView], fleet: Fleet) -> Iterator[Allocation]:
    """Yields each job that runs on those slices."""
    by_group = defaultdict(list)
    for view in views:
        for job in view.running_jobs:
            by_group[job.group].append((view, job))
    for group, runs in by_group.items():
        parts, own = fleet.snapshot.slurm.index.components(group), [view for view, _ in runs]
        whole = _has_every_slice(parts, own, fleet)
        unused = min(_unused_for(*run) for run in runs) if whole else 0
        yield Allocation(parts, runs, unused, _cancel_after(parts, own) if whole else 0)


def review(views: Iterable[SliceView], fleet: Fleet) -> Review:
    """Decides about each job. One whose comment lacks the warning is warned again."""
    snapshot, found = fleet.snapshot, Review([], {}, [])
    for each in allocations(views, fleet):
        group, half = each.job.group, each.cancel_after / 2
        if not each.cancel_after or each.unused_for < half:
            found.decisions.extend(_withdrawal(each))
            continue
        warned_at = snapshot.cache_state.idle_warnings.get(group, 0)
        is_warned = warned_at >= each.unused_since and not _comments(each, _warning(each))
        found.warned_at.update({group: warned_at} if is_warned else {})
        if is_warned and snapshot.now < each.cancel_at(warned_at):
            continue
        if not _is_just_read(each):
            found.to_read.extend(each.views)
        elif not is_warned:
            found.warned_at.update({group: snapshot.now} if _comments(each, _warning(each)) else {})
            found.decisions.append(_tell(each, _warning(each)))
        elif each.unused_for >= each.cancel_after:
            found.decisions.append(_cancellation(each))
    return found


def after_sending(state: CacheState, sent: Iterable[JobDecision], now: float) -> CacheState:
    """Returns the cache with the warnings that Slurm has accepted.

    A job whose comment is the site's counts as warned only now, as no later pass could tell.
    """
    texts = ((each.job, a.text) for each in sent for a in each.actions if isinstance(a, ChangeJob))
    warned = {group: now for group, text in texts if text.startswith(_WARNING)}
    return structs.replace(state, idle_warnings=warned | state.idle_warnings)


def _has_every_slice(parts: list[Job], views: list[SliceView], fleet: Fleet) -> bool:
    """Returns whether every component runs, and none has a slice that is not among the views."""
    names = {view.name for view in views}
    held = fleet.job_slices.held_by(parts)
    return all(part.state == "RUNNING" for part in parts) and all(s.name in names for s in held)


def _unused_for(view: SliceView, job: Job) -> float:
    """Returns for how long the job has left its chips unused. A host counts the time before too."""
    reading = view.reading(job)
    return min(reading.now.unused_for, reading.at - job.started_at) if reading else 0


def _cancel_after(parts: list[Job], views: list[SliceView]) -> int:
    """Returns the longest limit of the job's nodesets, or 0 if any of them spares it."""
    if not all(view.slice and not view.nodeset.tpu_service for view in views):
        return 0
    rules = [view.nodeset.idle_jobs for view in views]
    spared = (
        not rule.cancel_after
        or part.user in rule.exempt_users
        or part.account.lower() in rule.exempt_accounts
        or part.qos.lower() in rule.exempt_qos
        for rule in rules
        for part in parts
    )
    return 0 if any(spared) else max(rule.cancel_after for rule in rules)


def _is_just_read(allocation: Allocation) -> bool:
    snapshot = allocation.views[0].snapshot
    rechecked = snapshot.cloud.rechecked.issuperset(view.name for view in allocation.views)
    return rechecked and all(0 <= snapshot.now - each.at < _FRESH for each in allocation.readings)


def _warning(allocation: Allocation) -> str:
    half = duration(allocation.cancel_after / 2)
    return (
        f"{_WARNING} this job has used none of its TPU chips for {half}, and is cancelled in"
        f" another {half} unless it uses one"
    )


def _comments(allocation: Allocation, text: str) -> tuple[ChangeJob, ...]:
    due = (part for part in allocation.parts if may_replace(part, text, important=True))
    return tuple(ChangeJob(JobChange.COMMENT, part.id, text, part.name) for part in due)


def _tell(allocation: Allocation, text: str) -> JobDecision:
    """Puts the text on the job's terminal or in its output, in its comment and in the event log."""
    job, why = allocation.job, text.removeprefix(PREFIX).strip()
    actions = (ChangeJob(JobChange.NOTIFY, job.id, text), *_comments(allocation, text))
    firsts = {part.id: view.charging(part) for view, part in reversed(allocation.runs)}.values()
    events = tuple(event(view, EventKind.IDLE_JOB, why) for view in firsts)
    return JobDecision(job.group, why, actions, events=events)


def _cancellation(allocation: Allocation) -> JobDecision:
    unused = duration(allocation.cancel_after)
    told = _tell(
        allocation, our_reason(f"cancelled, as it used none of its TPU chips for {unused}")
    )
    cancel = change_whole(JobChange.CANCEL, allocation.job)
    return structs.replace(told, actions=(*told.actions, cancel))


def _withdrawal(allocation: Allocation) -> list[JobDecision]:
    """Returns what takes a warning off a job that still runs, if it has one."""
    warned = (
        p for p in allocation.parts if p.state == "RUNNING" and p.comment.startswith(_WARNING)
    )
    actions = tuple(ChangeJob(JobChange.COMMENT, p.id, _NO_LONGER, p.name) for p in warned)
    return [JobDecision(allocation.job.group, "it is no longer idle", actions)] if actions else []
