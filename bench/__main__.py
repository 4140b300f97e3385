"""Measure slurm-tpu against its targets, with a real slurmctld and an emulated cloud.

The table goes to stdout, and each run's samples to stderr as they come. The exit status is 1 if a
target was missed or a trial failed.
"""

import argparse
import dataclasses
import json
import os
import shlex
import sys
import time
from pathlib import Path

from bench import report, schedule
from bench.rows import ROWS
from bench.table import QUICK, Scale, Setting
from slurm_tpu.errors import Error
from slurm_tpu.sandbox import suites

_NAMES = [row.name for row in ROWS]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(_NAMES)}")
    add("--runs", type=int, default=3, help="for each median (default 3)")
    add("--quick", action="store_true", help="a few slices and short waits, to try it out")
    add("--slurm", metavar="SUITE", default=suites.SYSTEM, help="take Slurm from a Debian suite")
    add("--json", type=Path, metavar="FILE", help="also write the table and every sample there")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in _NAMES]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(_NAMES)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def main() -> int:
    args = _parse()
    rows = [row for row in ROWS if row.name in (args.rows or _NAMES)]
    setting = Setting(args.slurm, QUICK if args.quick else Scale(), args.runs)
    machine, began = report.look_at_machine(args.slurm), time.monotonic()
    if args.json:
        args.json.touch()  # fails now, not after the wait
    outcomes = schedule.run(list(dict.fromkeys(t for row in rows for t in row.trials)), setting)
    result = report.Report(
        command=shlex.join(["scripts/bench", *sys.argv[1:]]),
        machine=machine,
        runs=args.runs,
        minutes=(time.monotonic() - began) / 60,
        rows={row.name: report.judge(row, setting.scale, outcomes) for row in rows},
        side_by_side=report.side_by_side(outcomes),
        samples={outcome.trial.name: outcome.samples for outcome in outcomes},
    )
    print(*report.markdown(result), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(dataclasses.asdict(result), indent=2) + "\n")
    return int(not result.met)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Error, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # without waiting for the threads; each cluster ends with this process
