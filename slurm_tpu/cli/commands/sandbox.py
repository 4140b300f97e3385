"""Run a whole cluster on this machine: real Slurm, munge and Docker, and an emulated cloud.

Opens a shell in which sinfo, srun and slurm-tpu work, or runs one command there. Nothing in it
can reach the network, and all of it is gone when the shell ends. Needs root.

examples:
  slurm-tpu sandbox                            a shell
  slurm-tpu sandbox -- srun -p pod hostname    one command
  slurm-tpu sandbox --config my.yaml           rehearse your own nodesets
  slurm-tpu sandbox --slurm trixie             Slurm 24.11, from Debian 13
  slurm-tpu sandbox --preempt lab-pod-0        in that shell: take a TPU away
"""

import argparse
import sys
from pathlib import Path

from slurm_tpu.cli import output
from slurm_tpu.sandbox import rehearsal, shell, suites
from slurm_tpu.sandbox.namespace import require_root
from slurm_tpu.sandbox.sandbox import Sandbox


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("command", nargs="*", metavar="COMMAND", help="after --; default: a shell")
    add(
        "--slurm",
        metavar="SUITE",
        default=suites.SYSTEM,
        help="take Slurm from a Debian suite: bookworm, trixie or sid; default: this machine's",
    )
    add("--no-reconciler", action="store_true", help="do not run `reconcile --watch`")
    add = parser.add_argument_group("inside a sandbox").add_mutually_exclusive_group().add_argument
    add("--tpus", action="store_true", help="list the TPUs that the emulated cloud has")
    add("--preempt", metavar="TPU", help="preempt a TPU, which has its first node's name")
    add("--stockout", metavar="ZONE", nargs="+", help="leave these zones with no free chips")
    add("--outage", action="store_true", help="make the API fail every call")
    add("--restore", action="store_true", help="end the stockouts and the outage")
    add("--restart-slurmctld", action="store_true", help="as after an edit of slurm.conf")


def run(args: argparse.Namespace) -> int:
    if args.tpus:
        columns = ("name", "zone", "accelerator_type", "tier", "state")
        rows = [[tpu[column] for column in columns] for tpu in shell.cloud().tpus()]
        output.print_table(("TPU", "ZONE", "TYPE", "TIER", "STATE"), rows)
    elif args.preempt:
        shell.cloud().preempt(args.preempt, notice=shell.PREEMPTION_NOTICE)
        print(f"{args.preempt} has notice, and goes in {shell.PREEMPTION_NOTICE} s")
    elif args.stockout:
        shell.empty_zones(args.stockout)
        print(f"no capacity in {', '.join(args.stockout)}, until --restore")
    elif args.outage:
        shell.cloud().set_outage(True)
        print("the API is down, until --restore")
    elif args.restore:
        shell.restore_cloud()
        print("the API is up, and every zone has capacity")
    elif args.restart_slurmctld:
        shell.restart_slurmctld()
        print("slurmctld has restarted")
    else:
        return _start(args)
    return 0


def _start(args: argparse.Namespace) -> int:
    shell.require_outside()
    config = rehearsal.read(Path(args.config)) if args.config else rehearsal.DEFAULT
    require_root()
    if not suites.is_fetched(args.slurm):
        output.warn(f"downloading the Slurm of {args.slurm} into {suites.CACHE}, once")
    with output.progress("starting the sandbox"):
        sandbox = Sandbox(config, args.slurm, reconciler=not args.no_reconciler)
    with sandbox:
        for note in sandbox.notes:
            output.warn(note)
        if not args.command:
            print(shell.greeting(sandbox), file=sys.stderr)
        return shell.run(sandbox, args.command)
