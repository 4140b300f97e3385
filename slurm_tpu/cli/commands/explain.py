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

from rich.text import Text

from slurm_tpu import words
from slurm_tpu.cli import output, wiring
from slurm_tpu.cli.folders import refuse_ordinary_user, site_privacy
from slurm_tpu.config.document import quoted
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.core.jobs.stalls import ADVICE
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.jobs import QueuedJob
from slurm_tpu.core.model.slices import SliceState
from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.errors import UsageError
from slurm_tpu.reports import explanation, status
from slurm_tpu.reports.billed_time import TOTAL, JobCost
from slurm_tpu.reports.explanation import ExplainReport, Explanation
from slurm_tpu.reports.history import Entry
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient, find_job
from slurm_tpu.words import printable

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
        if job := explanation.JOB_NAME.fullmatch(args.subject):
            report = _of_job(job, observer)
        else:
            log = observer.ports.event_log
            report = explanation.of_node(args.subject, log, observer.observe(), args.all)
    output.warn_of_missing(report.missing)
    if report.is_empty:
        what = "job" if job else "TPU node"
        advice = "give a job's id or one node's name, as `slurm-tpu status` shows them"
        raise UsageError(f"nothing is known of a {what} {quoted(args.subject)}; {advice}")
    if args.json:
        output.print_json(report)
    else:
        _print(report)
    return 0


def _of_job(asked: re.Match[str], observer: ReadOnlyObserver) -> ExplainReport:
    client = SlurmClient(observer.config.slurm.bin_dir)

    def find(name: str) -> list[QueuedJob]:
        try:
            return [] if observer.no_slurm else find_job(client, name)
        except SlurmError as error:
            observer.no_slurm = str(error)
            return []

    jobs, ids = explanation.identify(asked, find)
    observed = observer.observe_jobs(jobs, ids)
    return explanation.of_job(asked, jobs, ids, observer.ports.event_log, observed)


def _print(report: ExplainReport) -> None:
    told = report.story
    for line in _summary(report):
        print(printable(line))
    if told.timeline:
        several = len({entry.slice for entry in told.timeline}) > 1
        headers = ["TIME", *(["SLICE"] if several else []), "TOOK", "WHAT"]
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
        yield f"ahead of it: {explanation.describe_ahead(report.ahead)}"
    yield from (f"{stall.message}; {ADVICE}" for stall in report.stalls)
    yield from map(status.who_holds, report.pools)
    yield from map(explanation.describe_wake, report.usual_wakes)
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
    """Returns a line on the job's state. It adds the plain id, which the timeline goes by."""
    also = f" (id {job.id})" if "+" in job.name or job.state != "PENDING" else ""
    who = job.name if job.name == str(job.id) else job.name + also
    why = f" ({job.reason})" if job.reason != "None" else ""
    return f"job {who} is {job.state} in {','.join(job.partitions)}{why}"


def _cells(entry: Entry, with_slice: bool) -> list[output.Cell]:
    took = "" if entry.seconds is None else words.duration(entry.seconds)
    took += "+" if entry.ongoing else ""
    what = Text(entry.text, _STYLES.get(entry.event, ""))
    return [output.local_time(entry.time), *([entry.slice] if with_slice else []), took, what]
