"""Builds the report of `explain`: a node's or a job's timeline, its state, and what comes next."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from math import inf

from msgspec import Struct, structs

from slurm_tpu.core.jobs.stalls import Stall
from slurm_tpu.core.model.events import Event, EventKind, HostLogs
from slurm_tpu.core.model.jobs import (
    NO_TIME_LIMIT,
    Job,
    PendingJob,
    QueuedJob,
    share_a_task,
    tasks_before,
)
from slurm_tpu.core.model.slices import SliceState, WaitingOn
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import launch_failure
from slurm_tpu.reports import billed_time, chip_use, history, status
from slurm_tpu.reports.billed_time import HOUR, Activity, Charge, JobCost, Window, charges, job_cost
from slurm_tpu.reports.chip_use import IdleJob, JobChipUse
from slurm_tpu.reports.history import Entry
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.reports.status import PoolRow, StatusRow
from slurm_tpu.reports.usage import times_to_ready
from slurm_tpu.words import duration
from slurm_tpu.worker.protocol import IMAGE, PREFIX

# A job's id as squeue prints it, perhaps cut short: 17, 17+1, 17_3, 17_[3-7%2], or a step's 17.0.
JOB_NAME = re.compile(
    r"(?P<name>(?P<id>[1-9][0-9]{0,9})"
    r"(?:\+(?P<offset>[0-9]{1,3})|_(?P<tasks>[0-9]{1,9}|\[[0-9][0-9,:%.-]{0,4000}\]?))?)"
    r"(?:\.(?:[0-9]{1,9}|batch|extern|interactive))?"
)

_OUTLOOKS = {
    SliceState.ASLEEP: "the next job that needs it creates a TPU",
    SliceState.STOPPED: "the next job that needs it starts its stopped TPU",
    SliceState.RUNNING: "it stays up while it has a job",
    SliceState.WARM: "keep_warm holds it awake, until a job takes it or needs its chips",
    SliceState.KEPT: "it stays up, and billed, until that time or `slurm-tpu keep --release`",
    SliceState.REPAIRING: "it returns by itself, or is replaced once repair_limit has passed",
    SliceState.LOST: "reconcile takes its nodes down, and a batch job runs again",
    SliceState.LEAKED: "reconcile releases its TPU",
    SliceState.UNCONFIGURED: "reconcile releases its TPU once no job is on it",
    SliceState.UNKNOWN: "too little is known to tell",
}
_WAKES = 20  # the usual wake is the median of this many
_BLOCKS = 16  # how many of the event log's newest blocks are searched for them
_NAMED = 5  # jobs in one sentence


class SliceOutlook(Struct, frozen=True):
    status: StatusRow
    next: str
    alike: int = 0  # further slices that are in the same state, with the same outlook


class JobEnd(Struct, frozen=True):
    """How a job's last run on a TPU ended, by the event log."""

    job: int
    name: str  # as squeue showed it
    time: float
    state: str  # empty if it was requeued, or Slurm forgot it before a pass saw its end
    exit_status: int | None
    signal: int | None
    text: str


class Explanation(Struct, frozen=True):
    timeline: list[Entry]
    earlier: int  # entries left out
    slices: list[SliceOutlook]
    cost: JobCost | None = None  # of a job, so far
    launch_failures: list[str] = []  # of the jobs that Slurm still lists
    images: list[str] = []  # for those jobs, each --container image being pulled, or why it failed
    unlogged: list[str] = []  # jobs that have run on a slice since the last reconcile pass
    ends: list[JobEnd] = []
    chip_use: JobChipUse | None = None  # None if it has not run
    hourly_cost: float | None = None  # of its slices, while it runs


class JobAhead(Struct, frozen=True):
    name: str  # as squeue shows it
    state: str
    user: str = ""  # of one that has a slice
    seconds_left: float | None = None  # of its time limit, if it runs and has one


class UsualWake(Struct, frozen=True):
    nodeset: str
    seconds: float  # the median, from Slurm's request until every host had registered
    wakes: int


class ExplainReport(Struct, frozen=True):
    subject: str
    jobs: list[QueuedJob]
    story: Explanation
    missing: dict[str, str]
    stalls: list[Stall] = []
    ssh: str = ""  # for a node whose TPU is up
    pools: list[PoolRow] = []  # that a pending job may draw on
    ahead: list[JobAhead] = []  # of a pending job
    usual_wakes: list[UsualWake] = []  # of the nodesets that a job waits for
    idle_jobs: list[IdleJob] = []
    owners: frozenset[str] = frozenset()  # of the jobs
    logs: list[HostLogs] | None = None  # if they were asked for
    time: float = 0

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.story.timeline or self.story.slices)


def outlook(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    """Returns what happens next to the slice, if no admin steps in."""
    if SLURM in observed.missing:
        return "unknown, as Slurm cannot be read; nothing changes while it is down"
    if not view.known:
        return "unknown, as Google's API cannot be read; nothing changes while it is down"
    return _planned(view, row, observed) or _expected(view, row, observed)


def describe_ahead(jobs: list[JobAhead]) -> str:
    named = [_job_words(job) for job in jobs[:_NAMED]]
    return "; ".join([*named, f"{len(jobs) - _NAMED} more"] if len(jobs) > _NAMED else named)


def describe_wake(wake: UsualWake) -> str:
    over = (
        f"the median of its last {wake.wakes} wakes" if wake.wakes > 1 else "its only wake so far"
    )
    return f"a slice of {wake.nodeset} is usually up in {duration(wake.seconds)} ({over})"


def identify(
    asked: re.Match[str],
    find: Callable[[str], list[QueuedJob]],
    segments: Sequence[history.Segment],
) -> tuple[list[QueuedJob], set[int]]:
    """Returns the jobs that `find` knows by a JOB_NAME, and the plain ids that it stands for.

    The event log has those of the tasks and components that Slurm has forgotten.
    """
    jobs = find(asked["name"])
    parts = (part for each in segments for part in each.parts_of(int(asked["id"])).items())
    is_plain = bool(jobs) and all(job.name == str(job.id) for job in jobs)
    logged = set() if is_plain else {id_ for id_, name in parts if _is_part_of(name, asked)}
    if jobs or logged:
        return jobs, logged.union(job.id for job in jobs)
    # While Slurm knows job 17, a 17+1 that it lacks must not be taken for the unrelated job 18.
    if asked["tasks"] or (asked["offset"] and find(asked["id"])):
        return [], set()
    return [], {int(asked["id"]) + int(asked["offset"] or 0)}


def of_job(
    asked: re.Match[str],
    jobs: list[QueuedJob],
    ids: Collection[int],
    events: list[Event],
    log: history.Log,
    observed: PartialSnapshot,
) -> ExplainReport:
    """Explains the jobs that `identify` has found, from the `events` around them."""
    nodesets = observed.fleet.partitions.nodesets
    with_leaders = {*ids, *(j.het_leader for j in observed.snapshot.slurm.jobs if j.id in ids)}
    awaited = nodesets(each for job in jobs if job.state == "PENDING" for each in job.partitions)
    booting = nodesets(
        each for job in jobs if job.state == "CONFIGURING" for each in job.partitions
    )
    owners = (*(job.user for job in jobs), *(event.user for event in events if event.job in ids))
    return ExplainReport(
        subject=asked[0],
        jobs=jobs,
        story=_story_of_jobs(ids, awaited, events, observed),
        missing=observed.missing,
        stalls=[stall for stall in observed.stalls if stall.nodeset in awaited],
        pools=status.pools_of(awaited | _awaiting_pools(ids, observed), observed),
        ahead=_jobs_ahead(ids, observed, asked["tasks"] or ""),
        usual_wakes=_usual_wakes(awaited | booting, log.read_backwards()),
        idle_jobs=[each for each in status.idle_jobs(observed) if each.job in with_leaders],
        owners=frozenset(filter(None, owners)),
        time=observed.snapshot.now,
    )


def of_node(node: str, log: history.Log, observed: PartialSnapshot, whole: bool) -> ExplainReport:
    """Explains the node's slice: its last wake, or with `whole` all of its events."""
    events = (event for segment in log.segments() for event in _on_node(node, segment))
    now = observed.snapshot.now
    entries = _merged(history.timeline(each, now) for each in history.by_slice(events).values())
    shown = entries if whole else history.last_wake(entries)
    views = [view for view in observed.views if node in view.host_names]
    story = Explanation(shown, len(entries) - len(shown), _present(views, observed))
    nodesets = {each.status.nodeset for each in story.slices}
    stalls = [stall for stall in observed.stalls if stall.nodeset in nodesets]
    ssh = next(filter(None, (status.ssh_command(view, node) for view in views)), "")
    pools = status.pools_of(_nodesets_awaiting_pools(views), observed)
    return ExplainReport(node, [], story, observed.missing, stalls, ssh, pools, time=now)


def _is_part_of(name: str, asked: re.Match[str]) -> bool:
    """Returns whether the task or component of that name is among those that were asked for."""
    if asked["tasks"] and "_" in name:
        return share_a_task(asked["tasks"], name.partition("_")[2])
    return name == asked["name"] or asked["name"] == asked["id"]


def _awaiting_pools(ids: Collection[int], observed: PartialSnapshot) -> set[str]:
    return _nodesets_awaiting_pools(view for view in observed.views if _serves(view, ids, observed))


def _nodesets_awaiting_pools(views: Iterable[SliceView]) -> set[str]:
    return {v.nodeset.name for v in views if v.slice and v.record.wait.on is WaitingOn.POOL}


def _planned(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    """Returns the planner's problem, action or note for the slice, or nothing if it has none."""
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
        return "it gets a TPU once its pool's chips are free"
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
        return _obstacle(view, observed) or _OUTLOOKS.get(state, "reconcile returns it to service")
    return _OUTLOOKS[state]


def _obstacle(view: SliceView, observed: PartialSnapshot) -> str:
    """Returns why a sleeping slice would not get a TPU, or nothing if it would."""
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


def _story_of_jobs(
    ids: Collection[int], awaited: Collection[str], events: list[Event], observed: PartialSnapshot
) -> Explanation:
    """Returns the jobs' timeline and slices. `awaited` names the nodesets that they wait for."""
    snapshot, now = observed.snapshot, observed.snapshot.now
    running = chip_use.running_summaries(snapshot.readings, snapshot.cache_state, now)
    events = [*events, *(each for each in running if each.job in ids)]
    histories = history.by_slice(events)
    entries = _merged(
        history.entries_of_jobs(history.timeline(history.as_seen_by(ids, each), now), ids)
        for each in histories.values()
    )
    own = [event for each in histories.values() for event in each if event.job in ids]
    charged = [each for each in _charges(histories, observed) if each.span.payer.job in ids]
    unsummed = (c for c in charged if c.span.activity is Activity.RUNNING and not c.span.use)
    views = [view for view in observed.views if _serves(view, ids, observed)]
    story = Explanation(
        timeline=entries,
        earlier=0,
        slices=_present(views, observed),
        cost=job_cost(ids, charged),
        ends=_ends(own),
        chip_use=chip_use.of_job(own, sum(each.chip_hours for each in unsummed) * HOUR),
        hourly_cost=status.jobs_hourly_cost(
            [view for view in views for job in view.running_jobs if job.id in ids]
        ),
    )
    if awaited:
        candidates = (v for v in observed.views if v.slice and v.nodeset.name in awaited)
        return structs.replace(story, slices=_one_of_each_kind(_present(candidates, observed)))
    return structs.replace(
        story,
        launch_failures=_launch_failures(ids, observed),
        images=_images(ids, observed),
        unlogged=[] if entries else _unlogged(ids, observed),
    )


def _ends(events: Iterable[Event]) -> list[JobEnd]:
    """Returns the end of each job whose last run has ended."""
    runs = (e for e in events if e.event in (EventKind.JOB_STARTED, EventKind.JOB_ENDED))
    last = {event.job: event for event in sorted(runs, key=lambda event: event.time)}
    return [_end(event) for event in last.values() if event.event is EventKind.JOB_ENDED]


def _end(event: Event) -> JobEnd:
    code = re.fullmatch("([0-9]+):([0-9]+)", event.exit)
    exit_status, signal = (int(code[1]), int(code[2])) if code else (None, None)
    name, text = event.job_name or str(event.job), history.outcome(event.state, event.exit)
    return JobEnd(event.job, name, event.time, event.state, exit_status, signal, text)


def _on_node(node: str, segment: history.Segment) -> list[Event]:
    """Returns the events of the slices that had the node then, as the config may have changed."""
    names = {name for name, most in segment.slices().items() if history.has_host(name, most, node)}
    return [e for e in segment.events(names) if history.has_host(e.slice, e.hosts, node)]


def _unlogged(ids: Collection[int], observed: PartialSnapshot) -> list[str]:
    """Returns those of the jobs that have run on a slice and are not in the event log yet."""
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


def _charges(histories: dict[str, list[Event]], observed: PartialSnapshot) -> Iterator[Charge]:
    snapshot = observed.snapshot
    cached = billed_time.slices_with_tpus(snapshot.cache_state, snapshot.now)
    existing = None if CACHE in observed.missing else cached
    bills = billed_time.slice_bills(histories, snapshot.now, existing)
    return charges((tpu for bill in bills for tpu in bill.tpus), Window(0, inf))


def _serves(view: SliceView, ids: Collection[int], observed: PartialSnapshot) -> bool:
    """Returns whether the slice has one of the jobs, or still has its TPU after one."""
    if SLURM not in observed.missing and view.active_jobs:
        return any(job.id in ids for job in view.active_jobs)
    return view.record.last_job.id in ids and view.record.tpu.ref is not None


def _merged(timelines: Iterable[list[Entry]]) -> list[Entry]:
    return sorted((entry for each in timelines for entry in each), key=lambda entry: entry.time)


def _present(views: Iterable[SliceView], observed: PartialSnapshot) -> list[SliceOutlook]:
    rows = ((view, status.row(view, observed)) for view in views)
    return [SliceOutlook(row, outlook(view, row, observed)) for view, row in rows]


def _one_of_each_kind(slices: Iterable[SliceOutlook]) -> list[SliceOutlook]:
    groups: dict[tuple[object, ...], list[SliceOutlook]] = {}
    for each in slices:
        groups.setdefault((each.status.nodeset, each.status.state, each.next), []).append(each)
    return [structs.replace(first, alike=len(rest)) for first, *rest in groups.values()]


def _jobs_ahead(ids: Collection[int], observed: PartialSnapshot, tasks: str = "") -> list[JobAhead]:
    """Returns the jobs on the slices that these pending jobs want, then those earlier in line.

    An array's pending tasks share one id, so `tasks` says which of them are meant.
    """
    now, queue = observed.snapshot.now, observed.queue
    own = [job for job in queue.pending if job.id in ids and not job.completing]
    if not own:
        return []
    wanted = {name for job in own for name in queue.nodesets_of(job)}
    views = (view for name in sorted(wanted) for view in queue.members[name])
    holding = {job.id: job for view in views for job in view.active_jobs if job.id not in ids}
    place = min(map(queue.place, own))
    earlier = takewhile(lambda parts: min(map(queue.place, parts)) < place, queue.line(wanted))
    return [
        *(_holder(job, now) for job in sorted(holding.values(), key=lambda job: job.ended_at)),
        *(_queued(j) for parts in earlier for j in parts if wanted & {*queue.nodesets_of(j)}),
        *_earlier_tasks(own, tasks),
    ]


def _usual_wakes(
    nodesets: Collection[str], newest_first: Iterator[history.Block]
) -> list[UsualWake]:
    blocks = [block.events() for block in islice(newest_first, _BLOCKS if nodesets else 0)]
    events = (event for block in reversed(blocks) for event in block if event.nodeset in nodesets)
    taken = defaultdict(list)
    for event, seconds in times_to_ready(events, {}):
        taken[event.nodeset].append(max(0, seconds))
    latest = {nodeset: each[-_WAKES:] for nodeset, each in sorted(taken.items())}
    return [UsualWake(name, statistics.median(each), len(each)) for name, each in latest.items()]


def _holder(job: Job, now: float) -> JobAhead:
    limited = job.running and 0 < job.ended_at - now < NO_TIME_LIMIT
    left = round(job.ended_at - now) if limited else None
    return JobAhead(job.squeue_id, job.state, job.user, left)


def _queued(job: PendingJob) -> JobAhead:
    return JobAhead(job.squeue_id, "PENDING")


def _earlier_tasks(own: list[PendingJob], tasks: str) -> Iterator[JobAhead]:
    for job in own:
        array, _, listed = job.name.partition("_")
        if earlier := tasks_before(tasks, listed):
            yield JobAhead(f"{array}_{earlier}", "PENDING")


def _job_words(job: JobAhead) -> str:
    owner = f" of {job.user}" if job.user else ""
    left = f" for at most {duration(job.seconds_left)} more" if job.seconds_left else ""
    return f"job {job.name}{owner}, {job.state.lower()}{left}"
