"""Report chip-hours and list-price cost from the event log, and each zone's record.

Time is split into booting, running, idle and leaked. That of slices kept warm is a line of its own,
and each pool shows the share that went unused. It needs neither Slurm nor the cloud, and writes
nothing. Cost is at the price that was recorded with each event, and shows as ? if none was known.

examples:
  slurm-tpu usage                               by user, for all that is recorded
  slurm-tpu usage --by account --since 7d
  slurm-tpu usage --by job --since 1d           with what each job paid for unused chips
  slurm-tpu usage --since 2026-03-01 --until 2026-04-01 --csv > march.csv
  slurm-tpu usage --zones --csv                 preemptions and time to ready
"""

import argparse
import csv
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from typing import get_args

from msgspec import structs
from rich.console import Console
from rich.text import Text

from slurm_tpu import words
from slurm_tpu.cli import output
from slurm_tpu.cli.arguments import moment
from slurm_tpu.cli.report_sources import ReportSource
from slurm_tpu.core.model.chips import STATES
from slurm_tpu.errors import UsageError
from slurm_tpu.reports.billed_time import (
    BY_JOB,
    TOTAL,
    Activity,
    JobLine,
    UsageLine,
)
from slurm_tpu.reports.queries import Grouping, UsageQuery
from slurm_tpu.reports.usage import (
    PoolUsage,
    Usage,
    UsageByJob,
    Zone,
)
from slurm_tpu.words import printable

_PARTS = (*(activity.value for activity in Activity), TOTAL)
# The bars differ in shade as well as in colour, for those who see no colour.
_BARS = {
    Activity.BOOTING: ("▒", "cyan"),
    Activity.RUNNING: ("█", "green"),
    Activity.IDLE: ("░", "yellow"),
    Activity.LEAKED: ("▓", "red"),
}
_LONGEST_BAR = 30
_ZONE_HEADERS = ("ZONE", "TIER", "STARTS", "REFUSED", "PREEMPTED", "PREEMPTED/100H", "READY", "P90")
_POOL_HEADERS = ("POOL", "CHIPS", "SINCE", "CHIP-H", "IN-JOBS", "UNUSED", "NO-JOB", "NO-TPU")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", choices=get_args(Grouping), default="user", help="default: user")
    add("--since", type=moment, default=0, metavar="TIME", help="a local date or time, or 7d")
    add("--until", type=moment, metavar="TIME", help="up to, not including")
    add("--estimate", action="store_true", help="use today's prices where none was recorded")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--zones", action="store_true", help="only the table of zones")
    only.add_argument("--pools", action="store_true", help="only the table of pools")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV")
    form.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.until is not None and args.since >= args.until:
        raise UsageError("--since must be before --until")
    query = UsageQuery(args.by, args.since, args.until, args.estimate)
    with output.progress("reading the event log"):
        kind = UsageByJob if args.by in BY_JOB else Usage
        report: Usage = ReportSource(args.config).report(query, kind)
    if args.json:
        output.print_json(report)
    elif args.csv and args.zones:
        _write_csv(Zone.__struct_fields__, map(structs.astuple, report.zones))
    elif args.csv and args.pools:
        _write_csv(PoolUsage.__struct_fields__, map(structs.astuple, report.pools))
    elif args.csv:
        _write_lines(report)
    elif args.pools and not report.private:
        _print_pools(report.pools)
    else:
        _print(report, args.zones)
        if report.pools and not args.zones:
            print()
            _print_pools(report.pools)
    if report.private:
        output.warn("Slurm's PrivateData hides all but your own use")
    if args.estimate:
        output.warn("this is an estimate: hours with no recorded price are at today's prices")
    if report.ends_missing:
        tpus = words.count(report.ends_missing, "TPU")
        output.warn(f"the event log lacks the end of {tpus}; each is charged up to its last event")
    if report.unlogged:
        slices = words.count(report.unlogged, "slice")
        output.warn(f"the event log lacks the TPU of {slices}, whose use is unknown")
    return int(bool(report.unlogged))


def _print(report: Usage, only_zones: bool) -> None:
    if not report.lines and not report.zones:
        print("no use of a TPU is on record for that time")
        return
    print(f"{output.local_time(report.since)} to {output.local_time(report.until)}\n")
    if report.lines and not only_zones:
        _print_lines(report)
        print()
    if report.zones:
        output.print_table(_ZONE_HEADERS, [_zone_cells(zone) for zone in report.zones])


def _print_lines(report: Usage) -> None:
    total = report.total
    names = _name_columns(report.by)
    headers = [*(name.upper() for name in (*names, *_PARTS[:-1])), "CHIP-H", "COST", "UNUSED"]
    blanks = [""] * (len(names) - 1)
    rows = [
        *([_name(line), *_owner(line), *_figures(line)] for line in report.lines),
        [TOTAL, *blanks, *_figures(total)],
        ["cost", *blanks, *(words.dollars(total.cost[part]) for part in _PARTS[:-1]), "", "", ""],
    ]
    if sys.stdout.isatty():
        _print_with_bars(headers, rows, report.lines)
    else:
        output.print_table(headers, rows)
    if total.chip_hours[Activity.RUNNING.value]:
        print("UNUSED is what jobs paid for chips that they left unopened or idle")
    if total.avoidable_chip_hours:
        spent = (
            f"{words.dollars(total.avoidable_cost)} ({total.avoidable_chip_hours:,.2f} chip-hours)"
        )
        print(f"{spent} went to a later capacity entry while an earlier one had room")
    if report.still_running:
        print(f"{words.count(report.still_running, 'TPU')} still up, and counted until now")
    if total.unpriced_chip_hours:
        advice = "set `prices`, which --estimate applies to the past too"
        print(f"? {total.unpriced_chip_hours:,.2f} chip-hours have no price; {advice}")


def _print_with_bars(headers: list[str], rows: list[list[str]], lines: list[UsageLine]) -> None:
    """Prints the table with bars, of which the longest fills the width that the figures leave."""
    taken = sum(max(map(len, column)) + 3 for column in zip(headers, *rows, strict=True))
    room = min(max(Console().width - taken, 1), _LONGEST_BAR)
    bars = [_bar(line, room / (lines[0].chip_hours[TOTAL] or 1)) for line in lines]
    output.print_table([*headers, ""], [[*r, b] for r, b in zip_longest(rows, bars, fillvalue="")])
    keys = (Text(f"{mark} {part.value}", style) for part, (mark, style) in _BARS.items())
    output.print_line(Text("  ").join(keys))


def _name_columns(by: str) -> tuple[str, ...]:
    return (by, "user", "account") if by in BY_JOB else (by,)


def _name(line: UsageLine) -> str:
    if isinstance(line, JobLine) and line.tasks:
        return f"{line.name}_* ({words.count(line.tasks, 'task')})"
    return line.name or "(none)"


def _owner(line: UsageLine) -> tuple[str, ...]:
    return (line.user, line.account) if isinstance(line, JobLine) else ()


def _figures(line: UsageLine) -> list[str]:
    cost = words.dollars(line.cost[TOTAL])
    if line.cost[TOTAL] is None and line.known_cost:
        cost = f"{words.dollars(line.known_cost)}+?"
    return [*(f"{line.chip_hours[part]:,.2f}" for part in _PARTS), cost, _unused(line)]


def _unused(line: UsageLine) -> str:
    """Returns the cost of unused chips, with +? if a hundredth or more of their time is unknown."""
    running, text = line.chip_hours[Activity.RUNNING.value], words.dollars(line.known_unused_cost)
    if not running:
        return ""
    if line.unused_cost is None:
        return f"{text}+?" if line.known_unused_cost else "?"
    return f"{text}+?" if line.chip_use["unknown"] >= running / 100 else text


def _bar(line: UsageLine, scale: float) -> Text:
    bar = Text()
    ends = accumulate(line.chip_hours[activity.value] * scale for activity in _BARS)
    for (mark, style), end in zip(_BARS.values(), ends, strict=True):
        bar.append(mark * (round(end) - len(bar)), style)
    return bar


def _zone_cells(zone: Zone) -> list[str]:
    rate = zone.preemptions_per_100_hours
    return [
        zone.zone,
        zone.tier,
        *map(str, (zone.starts, zone.refusals, zone.preemptions)),
        "" if rate is None else f"{rate:,.1f}",
        *("" if s is None else words.duration(s) for s in (zone.ready_median, zone.ready_p90)),
    ]


def _print_pools(pools: list[PoolUsage]) -> None:
    if not pools:
        print("the config has no pool")
        return
    output.print_table(_POOL_HEADERS, [_pool_cells(pool) for pool in pools])
    print("shares are of each pool's size today; unused chips had a TPU with no job, or no TPU")


def _pool_cells(pool: PoolUsage) -> list[str]:
    if pool.unused_share is None:
        return [pool.pool, str(pool.chips), "not yet used", *[""] * 5]
    shares = (1 - pool.unused_share, pool.unused_share, pool.no_job_share, pool.no_tpu_share)
    period = (output.local_time(pool.since), f"{pool.chip_hours:,.2f}")
    return [pool.pool, str(pool.chips), *period, *(f"{share:.1%}" for share in shares)]


def _write_lines(report: Usage) -> None:
    headers = [
        *_name_columns(report.by),
        *(f"{part}_chip_hours" for part in _PARTS),
        *(f"{part}_cost" for part in _PARTS),
        *("known_cost", "unpriced_chip_hours"),
        *(f"chips_{state}_chip_hours" for state in STATES),
        *("unused_cost", "avoidable_chip_hours", "avoidable_cost"),
    ]
    rows = (
        (
            n.name,
            *_owner(n),
            *n.chip_hours.values(),
            *n.cost.values(),
            n.known_cost,
            n.unpriced_chip_hours,
            *n.chip_use.values(),
            n.unused_cost,
            n.avoidable_chip_hours,
            n.avoidable_cost,
        )
        for n in report.lines
    )
    _write_csv(headers, rows)


def _write_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([_not_a_formula(c) if isinstance(c, str) else c for c in row] for row in rows)


def _not_a_formula(text: str) -> str:
    """Returns the text, with a leading quote if a spreadsheet would run it as a formula."""
    text = printable(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
