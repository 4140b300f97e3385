"""All that `explain` tells of a node or a job: the timeline, the present, and the outlook."""

from collections.abc import Collection, Iterable, Sequence
from math import inf

from msgspec import Struct, structs

from slurm_tpu.core.model.events import Event
from slurm_tpu.core.model.states import SliceState, WaitingOn
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import launch_failure
from slurm_tpu.reports import billed_time, history, pools, status, timeline
from slurm_tpu.reports.charges import JobCost, Window, charges, job_cost
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.reports.status import StatusRow
from slurm_tpu.reports.timeline import Entry
from slurm_tpu.words import duration
from slurm_tpu.worker.protocol import IMAGE, PREFIX

# MERGED: What happens next to a slice, if nobody steps in.

_PLAIN = {
    SliceState.ASLEEP: "the next job that needs it creates a TPU",
    SliceState.STOPPED: "the next job that needs it starts its stopped TPU",
    SliceState.RUNNING: "it stays up until its job ends",
    SliceState.WARM: "keep_warm holds it awake, until a job takes it or needs its chips",
    SliceState.KEPT: "it stays up, and billed, until that time or `slurm-tpu keep --release`",
    SliceState.REPAIRING: "it returns by itself, or is replaced once repair_limit has passed",
    SliceState.LOST: "reconcile takes its nodes down, and a batch job runs again",
    SliceState.LEAKED: "reconcile releases its TPU",
    SliceState.UNCONFIGURED: "reconcile releases its TPU once no job is on it",
    SliceState.UNKNOWN: "too little is known to tell",
}


def outlook(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    if SLURM in observed.missing:
        return "nothing is created or released until Slurm answers"
    if not view.known:
        return "nothing is created or released until Google's API answers"
    return _planned(view, row, observed) or _expected(view, row, observed)


def _planned(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    """What the planner says of the slice: a problem, an action or a note. Empty if nothing."""
    forecast = observed.forecast
    assert forecast
    if problem := forecast.problems.get(view.name):
        return f"it needs an admin: {problem}"
    step = forecast.steps.get(view.name)
    if (
        step
        and step.actions
        and row.state in (SliceState.LOST, SliceState.LEAKED, SliceState.UNCONFIGURED)
    ):
        return f"reconcile acts in its next pass: {step.why}"
    return forecast.notes.get(view.name, "")


def _expected(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    state, timeouts = row.state, view.timeouts
    if row.waiting_on is WaitingOn.POOL:
        held = map(pools.who_holds, pools.drawn_on([row.nodeset], observed))
        return f"it gets a TPU once the chips are free: {'; '.join(held)}"
    if state is SliceState.PAUSED or row.waiting_on is WaitingOn.PAUSE:
        return f"it takes jobs again after `slurm-tpu unpause {row.nodeset}`"
    if state in (SliceState.QUEUED, SliceState.BOOTING):
        left = timeouts.resume_timeout - (view.now - (view.record.wake.asked_at or view.now))
        return f"jobs start once every host has registered; Slurm gives up in {duration(left)}"
    if state is SliceState.IDLE and view.slice and view.slice.static:
        return "it is static, so it stays up"
    if state is SliceState.IDLE:
        return f"Slurm powers it down once it has been idle for {duration(timeouts.suspend_time)}"
    if state is SliceState.DRAINED:
        return "it takes no job until an admin runs `scontrol update state=resume` on its nodes"
    if state is SliceState.RELEASING:
        then = "its TPU is released, and " if view.live else ""
        return f"{then}its nodes are free again within {duration(timeouts.suspend_timeout)}"
    if state in (SliceState.ASLEEP, SliceState.STOPPED, SliceState.BENCHED):
        return _obstacle(view, observed) or _PLAIN.get(state, "reconcile returns it to service")
    return _PLAIN[state]


def _obstacle(view: SliceView, observed: PartialSnapshot) -> str:
    """Why a sleeping slice would not get a TPU."""
    fleet = observed.fleet
    if cause := fleet.why_not_create(view.nodeset):
        return f"it cannot get a TPU: {cause}"
    if fleet.open_places(view.nodeset, view.name):
        return ""
    cooling = [
        found for p in fleet.capacity_lists[view.nodeset.name] if (found := fleet.cooldowns.of(p))
    ]
    if not cooling:
        return "it waits until another slice is released, as every max_slices is reached"
    left = min(cooldown.until for cooldown in cooling) - view.now
    return f"capacity is tried again in {duration(left)}, or after `slurm-tpu reset`"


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
        if job.id in ids and (job.running or job.ended_at > view.record.last_job.logged_until > 0)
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
    return view.record.last_job.id in ids and view.record.tpu.ref is not None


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
