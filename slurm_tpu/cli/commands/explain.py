"""Tell what happened to a node or a job, how long each step took, and what happens next.

Any node of a slice stands for the whole slice. A job also shows its cost so far. It writes nothing.

examples:
  slurm-tpu explain 4711              why is this job waiting?
  slurm-tpu explain lab-pod-2         the slice's last wake
  slurm-tpu explain lab-pod-2 --all   all of its recorded events
"""

import argparse
import re
from collections.abc import Iterator

from msgspec import Struct
from rich.text import Text

from slurm_tpu import words
from slurm_tpu.cli import output, wiring
from slurm_tpu.cli.folders import refuse_ordinary_user, site_privacy
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.problems import quoted
from slurm_tpu.core.jobs.stalls import ADVICE, Stall
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.jobs import QueuedJob
from slurm_tpu.core.model.states import SliceState
from slurm_tpu.driver.observe import ReadOnlyObserver
from slurm_tpu.errors import UsageError
from slurm_tpu.reports import explanation, pools, waiting
from slurm_tpu.reports.charges import TOTAL, JobCost
from slurm_tpu.reports.explanation import Explanation
from slurm_tpu.reports.partial_snapshot import SLURM, PartialSnapshot
from slurm_tpu.reports.pools import PoolRow
from slurm_tpu.reports.status import ssh_command
from slurm_tpu.reports.timeline import Entry
from slurm_tpu.reports.waiting import JobAhead, UsualWake
from slurm_tpu.slurm.client import SlurmClient, find_job
from slurm_tpu.words import printable

# As squeue prints an id, which it may cut short: 17, 17+1, 17_3, 17_[3-7%2], and a step's 17.0.
_JOB = re.compile(
    r"(?P<name>(?P<id>[1-9][0-9]{0,9})"
    r"(?:\+(?P<offset>[0-9]{1,3})|_(?P<tasks>[0-9]{1,9}|\[[0-9][0-9,:%.-]{0,4000}\]?))?)"
    r"(?:\.(?:[0-9]{1,9}|batch|extern|interactive))?"
)
_AFTER_FAILURE = (SliceState.RELEASING, SliceState.ASLEEP)
_STYLES = {
    **dict.fromkeys(
        (EventKind.FAILED, EventKind.PREEMPTED, EventKind.TERMINATED, EventKind.BROKEN), "red"
    ),
    **dict.fromkeys(
        (EventKind.REFUSED, EventKind.ERROR, EventKind.ORPHANED, EventKind.BENCHED), "yellow"
    ),
    **dict.fromkeys((EventKind.REGISTERED, EventKind.JOB_STARTED), "green"),
}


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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subject", metavar="NODE|JOB", help="a node's name, or a job's id as squeue prints it"
    )
    parser.add_argument("--all", action="store_true", help="of a node, earlier wakes too")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    refuse_ordinary_user(site_privacy().past)
    config = load_config(find_config(args.config))
    with output.progress("reading the event log"):
        observer = wiring.read_only_observer(config)
        observed = observer.observe()
        if job := _JOB.fullmatch(args.subject):
            report = _of_job(job, observer, observed)
        else:
            report = _of_node(args.subject, observer, observed, args.all)
    output.warn_of_missing(report.missing)
    if not (report.jobs or report.story.timeline or report.story.slices):
        what = "job" if job else "TPU node"
        advice = "give a job's id or one node's name, as `slurm-tpu status` shows them"
        raise UsageError(f"nothing is known of a {what} {quoted(args.subject)}; {advice}")
    if args.json:
        output.print_json(report)
    else:
        _print(report)
    return 0


def _of_node(
    node: str, observer: ReadOnlyObserver, observed: PartialSnapshot, whole: bool
) -> ExplainReport:
    told = explanation.of_node(node, observer.ports.event_log.segments(), observed, whole)
    stalls = _stalls({each.status.nodeset for each in told.slices}, observed)
    ssh = next(filter(None, (ssh_command(view, node) for view in observed.views)), "")
    return ExplainReport(node, [], told, observed.missing, stalls, ssh)


def _of_job(
    asked: re.Match[str], observer: ReadOnlyObserver, observed: PartialSnapshot
) -> ExplainReport:
    jobs, ids = _find(asked, SlurmClient(observer.config.slurm.bin_dir), observed)
    awaited = {each for job in jobs if job.state == "PENDING" for each in job.partitions}
    booting = {each for job in jobs if job.state == "CONFIGURING" for each in job.partitions}
    event_log = observer.ports.event_log
    return ExplainReport(
        subject=asked[0],
        jobs=jobs,
        story=explanation.of_jobs(ids, awaited, event_log.segments(), observed),
        missing=observed.missing,
        stalls=_stalls(awaited, observed),
        pools=pools.drawn_on(awaited, observed),
        ahead=waiting.jobs_ahead(ids, observed, asked["tasks"] or ""),
        usual_wakes=waiting.usual_wakes(awaited | booting, event_log.read_backwards()),
    )


def _find(
    asked: re.Match[str], client: SlurmClient, observed: PartialSnapshot
) -> tuple[list[QueuedJob], set[int]]:
    """The jobs that Slurm knows by that name, and their plain ids or else the likely one.

    Components have consecutive ids, but only Slurm knows that of an array's task.
    """
    answers = SLURM not in observed.missing
    if answers and (jobs := find_job(client, asked["name"])):
        return jobs, {job.id for job in jobs}
    # While Slurm knows job 17, a 17+1 that it lacks is no name for the unrelated job 18.
    if asked["tasks"] or (asked["offset"] and answers and find_job(client, asked["id"])):
        return [], set()
    return [], {int(asked["id"]) + int(asked["offset"] or 0)}


def _stalls(nodesets: set[str], observed: PartialSnapshot) -> list[Stall]:
    """Another job's stall holds up all behind it."""
    return [stall for stall in observed.stalls if stall.nodeset in nodesets]


def _print(report: ExplainReport) -> None:
    told = report.story
    for line in _summary(report):
        print(printable(line))
    if told.timeline:
        several = len({entry.slice for entry in told.timeline}) > 1
        headers = ["TIME", *["SLICE"] * several, "TOOK", "WHAT"]
        output.print_table(headers, [_cells(entry, several) for entry in told.timeline])
    elif told.unlogged:
        print("it found its slice awake, and enters the event log at the next reconcile pass")
    else:
        print("no event has been recorded for it")
    if told.earlier:
        print(f"--all shows {words.count(told.earlier, 'earlier event')}")
    _print_slices(told)
    if report.ssh:
        print("shell:", printable(report.ssh))


def _summary(report: ExplainReport) -> Iterator[str]:
    yield from map(_state_of, report.jobs)
    yield from report.story.launch_failures
    yield from report.story.images
    if report.ahead:
        yield f"ahead of it: {waiting.describe_ahead(report.ahead)}"
    yield from (f"{stall.message}; {ADVICE}" for stall in report.stalls)
    yield from map(pools.who_holds, report.pools)
    yield from map(waiting.describe_wake, report.usual_wakes)
    if any("+" in job.name and job.state == "PENDING" for job in report.jobs):
        yield "only a backfill pass starts a heterogeneous job, each bf_interval (30 s if unset)"
    if (cost := report.story.cost) and cost.lines:
        yield f"cost: {_cost_of(cost)}"


def _print_slices(told: Explanation) -> None:
    failed = {entry.slice for entry in told.timeline if entry.event is EventKind.FAILED}
    for each in told.slices:
        row = each.status
        more = f" (like {words.count(each.alike, 'other')})" if each.alike else ""
        state = f"{row.slice} is {row.state.value}{more}"
        # The Reason of a slice that has failed is the cause that the timeline has just given.
        repeats = row.slice in failed and not row.waiting_on and row.state in _AFTER_FAILURE
        print(
            "\nnow: ", printable(f"{state}: {row.detail}" if row.detail and not repeats else state)
        )
        for text in row.disagreements:
            print(f"but:  {text}")
        print("next:", printable(each.next))


def _cost_of(cost: JobCost) -> str:
    total = cost.total
    parts = (f"{n:,.2f} {part}" for part, n in total.chip_hours.items() if n and part != TOTAL)
    used = f"{total.chip_hours[TOTAL]:,.2f} chip-hours so far ({', '.join(parts)})"
    if not total.unpriced_chip_hours:
        return f"{words.dollars(total.known_cost)} for {used}"
    known = f"at least {words.dollars(total.known_cost)}" if total.known_cost else "unknown"
    return f"{known} for {used}; {total.unpriced_chip_hours:,.2f} have no recorded price"


def _state_of(job: QueuedJob) -> str:
    """The timeline knows a component or a task only by its plain id."""
    also = f" (id {job.id})" if "+" in job.name or job.state != "PENDING" else ""
    who = job.name if job.name == str(job.id) else job.name + also
    why = f" ({job.reason})" if job.reason != "None" else ""
    return f"job {who} is {job.state} in {','.join(job.partitions)}{why}"


def _cells(entry: Entry, with_slice: bool) -> list[output.Cell]:
    took = "" if entry.seconds is None else words.duration(entry.seconds) + "+" * entry.ongoing
    what = Text(entry.text, _STYLES.get(entry.event, ""))
    return [output.local_time(entry.time), *[entry.slice] * with_slice, took, what]
