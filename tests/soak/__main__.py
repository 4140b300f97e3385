"""Run a seeded stream of jobs and faults on a real Slurm, then check that the cluster recovers."""

import argparse
import sys
import time
from pathlib import Path

from slurm_tpu.errors import Error
from slurm_tpu.sandbox import suites
from tests.soak.soak import soak


def main():
    args = _parse_arguments()
    folder = args.logs or Path(
        f"/var/tmp/soak-{args.slurm}-{args.seed}-{time.strftime('%F-%H%M%S')}"
    )
    try:
        outcome = soak(args.slurm, args.minutes, args.seed, folder.resolve())
    except Error as error:
        sys.exit(f"the soak could not go on: {error}")
    except KeyboardInterrupt:
        return 130
    print(outcome.text)
    return int(not outcome.passed)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    add = parser.add_argument
    add("--slurm", default=suites.SYSTEM, metavar="SUITE", help="system, bookworm, trixie or sid")
    add("--minutes", type=float, default=20, help="how long new faults begin (default 20)")
    add("--seed", type=int, default=0, help="picks the jobs and the faults (default 0)")
    add("--logs", type=Path, metavar="DIR", help="a new folder for the logs (default in /var/tmp)")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be more than 0")
    if args.logs and args.logs.exists():
        parser.error(f"{args.logs} exists, and the logs of two soaks would be mixed")
    return args


if __name__ == "__main__":
    sys.exit(main())
