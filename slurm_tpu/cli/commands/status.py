"""Show each slice as Slurm, the cache and the cloud see it, and where they disagree.

A running job also shows its chips' duty cycle and HBM. It writes nothing. If one of the three
cannot be read, it shows what the others know, says which is missing, and exits with 1.

examples:
  slurm-tpu status
  slurm-tpu status pod --active     one nodeset, without its sleeping slices
  slurm-tpu status --watch
  slurm-tpu status --json | jq '.slices[] | select(.disagreements != [])'
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Iterator

import msgspec
from rich.console import Group
from rich.live import Live
from rich.text import Text

from slurm_tpu import words
from slurm_tpu.cli import chip_text, output
from slurm_tpu.cli.arguments import seconds
from slurm_tpu.cli.report_sources import ReportSource
from slurm_tpu.core.jobs.stalls import ADVICE
from slurm_tpu.core.model.slices import SliceState
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.reports import status
from slurm_tpu.reports.partial_snapshot import complaints
from slurm_tpu.reports.queries import StatusQuery
from slurm_tpu.reports.status import StatusReport, StatusRow
from slurm_tpu.words import printable

_HEADERS = ("SLICE", "STATE", "JOB", "USER", "DUTY", "HBM", "ZONE", "TIER", "AGE", "COST/H")
_SOURCE_HEADERS = ("SLURM", "CACHE", "CLOUD")
_STYLES = {
    SliceState.RUNNING: "green",
    **dict.fromkeys((SliceState.ASLEEP, SliceState.STOPPED), "dim"),
    **dict.fromkeys((SliceState.QUEUED, SliceState.BOOTING, SliceState.RELEASING), "cyan"),
    **dict.fromkeys(
        (
            SliceState.IDLE,
            SliceState.WARM,
            SliceState.PAUSED,
            SliceState.KEPT,
            SliceState.REPAIRING,
            SliceState.BENCHED,
            SliceState.DRAINED,
        ),
        "yellow",
    ),
    **dict.fromkeys(
        (SliceState.LOST, SliceState.LEAKED, SliceState.UNCONFIGURED, SliceState.UNKNOWN),
        "bold red",
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("nodeset", nargs="?", metavar="NODESET", help="default: all")
    add("--active", action="store_true", help="leave out the slices that are simply asleep")
    add("--wide", action="store_true", help="add what each of the three says")
    add("--watch", action="store_true", help="keep it up to date")
    add("--interval", type=seconds, default=5, metavar="SECONDS", help="for --watch (default 5)")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    source, query = ReportSource(args.config), StatusQuery(args.nodeset, args.active)
    with output.progress("asking Slurm and the cloud"):
        report: StatusReport = source.report(query, StatusReport)

    def reports() -> Iterator[StatusReport]:
        yield report
        while True:
            source.pause(args.interval)
            try:
                yield source.report(query, StatusReport)
            except UsageError:
                raise
            except Error as error:  # as while the reconciler restarts
                yield StatusReport(time.time(), {"the cluster": str(error)}, [])

    if args.watch:
        _watch(reports(), args)
    elif args.json:
        output.print_json(report)
    else:
        _print(report, args.wide)
    output.warn_of_missing(report.missing)
    return int(bool(report.missing))


def _watch(reports: Iterator[StatusReport], args: argparse.Namespace) -> None:
    if sys.stdout.isatty() and not args.json:
        with Live(auto_refresh=False, screen=True) as live:
            for report in reports:
                live.update(_screen(report, args.wide), refresh=True)
    for report in reports:
        if args.json:
            print(msgspec.json.encode(report).decode())
        else:
            print(output.local_time(report.time))
            _print(report, args.wide)
            print()
        sys.stdout.flush()
        output.warn_of_missing(report.missing)


def _screen(report: StatusReport, wide: bool) -> Group:
    """Returns the view for --watch, with what matters most first, as the screen cuts it off."""
    rows = sorted(
        report.slices, key=lambda row: (not row.disagreements, row.state is SliceState.ASLEEP)
    )
    return Group(
        Text(f"{output.local_time(report.time)}  {_summary(report)}", "bold"),
        *(Text(complaint, "bold red") for complaint in complaints(report.missing)),
        *_pools_and_pauses(report),
        *_alarms(report),
        output.table(*_table(rows, wide)),
        *_remarks(rows),
    )


def _print(report: StatusReport, wide: bool) -> None:
    output.print_table(*_table(report.slices, wide))
    print(f"\n{_summary(report)}")
    for remark in (*_pools_and_pauses(report), *_alarms(report), *_remarks(report.slices)):
        output.print_line(remark)


def _table(rows: list[StatusRow], wide: bool) -> tuple[tuple[str, ...], list[list[output.Cell]]]:
    headers = _HEADERS + (_SOURCE_HEADERS if wide else ())
    lines = (line for row in rows for line in (_cells(row, wide), *_sharing_lines(row)))
    return headers, [[*line, *[""] * (len(headers) - len(line))] for line in lines]


def _sharing_lines(row: StatusRow) -> Iterator[list[output.Cell]]:
    """Yields a line for each job that has one chip of the row's host."""
    for job in row.sharing:
        use = chip_text.cells(job.chips) if row.state is SliceState.RUNNING else ()
        yield ["  1 chip", "", job.job_name, row.user, *use]


def _cells(row: StatusRow, wide: bool) -> list[output.Cell]:
    has_one_job = row.job and row.state is SliceState.RUNNING and not row.sharing
    return [
        row.slice,
        Text(row.state.value + ("!" if row.disagreements else ""), _STYLES[row.state]),
        words.count(len(row.sharing), "job") if row.sharing else row.job_name,
        row.user,
        *(chip_text.cells(row.chips) if has_one_job else ("", "")),
        row.zone,
        row.tier,
        "" if row.age is None else words.duration(row.age),
        "" if row.hourly_cost == 0 else words.dollars(row.hourly_cost),
        *((row.slurm, row.cache, row.cloud) if wide else ()),
    ]


def _summary(report: StatusReport) -> str:
    rows = report.slices
    if not rows and (report.missing or report.private):
        return "no slice can be shown"
    counts = Counter(row.state for row in rows)
    states = ", ".join(f"{counts[state]} {state.value}" for state in SliceState if counts[state])
    known = sum(row.hourly_cost or 0 for row in rows)
    unknown = sum(row.hourly_cost is None for row in rows)
    costs = [f"{words.dollars(known)} an hour"] if known or not unknown else []
    costs += [f"{words.count(unknown, 'slice')} of unknown cost"] if unknown else []
    return f"{states or 'no slices'}; {', and '.join(costs)}"


def _pools_and_pauses(report: StatusReport) -> Iterator[Text]:
    yield from (Text(printable(status.pool_summary(pool))) for pool in report.pools)
    yield from (Text(printable(notice), "yellow") for notice in report.paused.values())
    if report.private:
        yield Text("Slurm's PrivateData hides some of what concerns other users", "dim")


def _alarms(report: StatusReport) -> Iterator[Text]:
    yield from (Text(printable(f"! {stall.message}; {ADVICE}"), "red") for stall in report.stalls)
    yield from (Text(printable(job.message(report.time)), "yellow") for job in report.idle_jobs)
    if avoidable := status.avoidable_summary(report.slices):
        yield Text(avoidable, "yellow")


def _remarks(rows: list[StatusRow]) -> Iterator[Text]:
    """Yields the remarks under the table, with one line for a remark that many slices share."""
    slices: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for text in row.disagreements:
            slices.setdefault(("! ", text), []).append(row.slice)
        unknown = row.why_unknown and f"chip use is unknown: {row.why_unknown}"
        for text in filter(None, (row.detail, row.rollout, unknown)):
            slices.setdefault(("", text), []).append(row.slice)
    for (mark, text), names in sorted(slices.items(), key=lambda item: not item[0][0]):
        yield Text(printable(f"{mark}{words.first_of(names)}: {text}"), "red" if mark else "")
