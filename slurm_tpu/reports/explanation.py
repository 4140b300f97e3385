"""All that `explain` tells of a node or a job: the timeline, the present, and the outlook."""

from collections.abc import Collection, Iterable, Sequence
from math import inf

from msgspec import Struct, structs

from slurm_tpu.core.values.events import Event
from slurm_tpu.core.values.launches import launch_failure
from slurm_tpu.core.values.reasons import IMAGE, PREFIX
from slurm_tpu.core.values.view import SliceView
from slurm_tpu.reports import billed_time, history, status, timeline
from slurm_tpu.reports.charges import JobCost, charges, job_cost
from slurm_tpu.reports.outlook import outlook
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.reports.timeline import Entry
from slurm_tpu.reports.window import Window


class SliceOutlook(Struct, frozen=True):
    status: status.StatusRow
    next: str
    alike: int = 0  # further slices that are in the same state, with the same outlook


class Explanation(Struct, frozen=True):
    timeline: list[Entry]
    earlier: int  # entries left out
    slices: list[SliceOutlook]
    cost: JobCost | None = None  # of a job, so far
    launch_failures: list[str] = []  # of the jobs that Slurm still lists
    images: list[str] = []  # for those jobs, each --container image being pulled, or why it failed
    unlogged: list[str] = []  # jobs that have run on a slice since the last reconcile pass


def of_node(
    node: str, segments: Sequence[history.Segment], observed: PartialSnapshot, whole: bool
) -> Explanation:
    histories = history.by_slice(event for each in segments for event in _on_node(node, each))
    entries = _merged(timeline.entries(each, observed.snapshot.now) for each in histories.values())
    shown = entries if whole else timeline.last_wake(entries)
    views = [view for view in observed.views if node in view.host_names]
    return Explanation(shown, len(entries) - len(shown), _present(views, observed))


def of_jobs(
    ids: Collection[int],
    awaited: Collection[str],
    segments: Sequence[history.Segment],
    observed: PartialSnapshot,
) -> Explanation:
    """Explain the jobs. `awaited` names the partitions that they are pending in."""
    histories = history.by_slice(history.around_jobs(ids, segments))
    now = observed.snapshot.now
    entries = _merged(timeline.of_jobs(timeline.entries(s, now), ids) for s in histories.values())
    own = [view for view in observed.views if _serves(view, ids, observed)]
    cost = _cost(ids, histories, observed)
    if awaited:
        candidates = [
            view for view in observed.views if view.slice and view.nodeset.name in awaited
        ]
        return Explanation(entries, 0, _condensed(_present(candidates, observed)), cost)
    failures, images = _launch_failures(ids, observed), _images(ids, observed)
    unlogged = [] if entries else _unlogged(ids, observed)
    return Explanation(entries, 0, _present(own, observed), cost, failures, images, unlogged)


def _on_node(node: str, segment: history.Segment) -> list[Event]:
    """Returns the events of the slices that had the node then, as the config may have changed."""
    names = {name for name, most in segment.slices().items() if timeline.has_host(name, most, node)}
    return [e for e in segment.events(names) if timeline.has_host(e.slice, e.hosts, node)]


def _unlogged(ids: Collection[int], observed: PartialSnapshot) -> list[str]:
    found = {
        job.squeue_id: None
        for view in observed.views
        for job in view.jobs
        if job.id in ids and (job.running or job.ended_at > view.record.jobs_until > 0)
    }
    return list(found)


def _images(ids: Collection[int], observed: PartialSnapshot) -> list[str]:
    jobs = (job for job in observed.snapshot.slurm.jobs if job.id in ids)
    told = (job for job in jobs if job.comment.startswith(IMAGE))
    return [f"job {job.squeue_id}:{job.comment.removeprefix(PREFIX)}" for job in told]


def _launch_failures(ids: Collection[int], observed: PartialSnapshot) -> list[str]:
    failed = {
        job.id: f"job {job.squeue_id} was {launch_failure(job, view.nodeset)}"
        for view in observed.views
        for job in view.jobs
        if view.slice and job.id in ids and job.unopened
    }
    return list(failed.values())


def _cost(
    ids: Collection[int], histories: dict[str, list[Event]], observed: PartialSnapshot
) -> JobCost:
    snapshot = observed.snapshot
    cached = billed_time.slices_with_tpus(snapshot.cache_state, snapshot.now)
    existing = None if CACHE in observed.missing else cached
    bills = billed_time.slice_bills(histories, snapshot.now, existing)
    tpus = (tpu for bill in bills for tpu in bill.tpus)
    return job_cost(ids, charges(tpus, Window(0, inf)))


def _serves(view: SliceView, ids: Collection[int], observed: PartialSnapshot) -> bool:
    """Whether the slice has one of the jobs, or is still up or being released after one."""
    if SLURM not in observed.missing and view.active_jobs:
        return any(job.id in ids for job in view.active_jobs)
    return view.record.job in ids and view.record.ref is not None


def _merged(timelines: Iterable[list[Entry]]) -> list[Entry]:
    return sorted((entry for each in timelines for entry in each), key=lambda entry: entry.time)


def _present(views: Iterable[SliceView], observed: PartialSnapshot) -> list[SliceOutlook]:
    rows = ((view, status.row(view, observed)) for view in views)
    return [SliceOutlook(row, outlook(view, row, observed)) for view, row in rows]


def _condensed(slices: Iterable[SliceOutlook]) -> list[SliceOutlook]:
    groups: dict[tuple[object, ...], list[SliceOutlook]] = {}
    for each in slices:
        groups.setdefault((each.status.nodeset, each.status.state, each.next), []).append(each)
    return [structs.replace(first, alike=len(rest)) for first, *rest in groups.values()]
