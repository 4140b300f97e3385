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
import os
import subprocess
import sys
from pathlib import Path

from slurm_tpu.cli import output
from slurm_tpu.config import document
from slurm_tpu.config.load import load_config
from slurm_tpu.config.problems import ProblemList
from slurm_tpu.errors import UsageError
from slurm_tpu.sandbox import rehearsal, shell, suites
from slurm_tpu.sandbox.emulator.client import Control
from slurm_tpu.sandbox.namespace import require_root
from slurm_tpu.sandbox.restart import restart_slurmctld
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
    inside = shell.CLOUD_VARIABLE in os.environ
    controls_cloud = args.tpus or args.preempt or args.stockout or args.outage or args.restore
    if (controls_cloud or args.restart_slurmctld) and not inside:
        raise UsageError("that works only inside a sandbox; start one with `slurm-tpu sandbox`")
    if args.restart_slurmctld:
        require_root()
        restart_slurmctld()
        print("slurmctld has restarted")
        return 0
    if controls_cloud:
        _control_cloud(Control(os.environ[shell.CLOUD_VARIABLE]), args)
        return 0
    if inside:
        raise UsageError("this is already a sandbox; `exit` leaves it")
    config = _read(Path(args.config)) if args.config else rehearsal.DEFAULT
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
        status = subprocess.run(shell.command_line(sandbox, args.command)).returncode
    return status if status >= 0 else 128 - status


def _read(path: Path) -> rehearsal.Document:
    load_config(path)  # so that a fault is reported in the user's own file
    tree = document.parse_document(document.read_file(path), ProblemList(str(path)))
    return dict(tree.plain())


def _control_cloud(cloud: Control, args: argparse.Namespace) -> None:
    zones = {zone for each in load_config(shell.CONFIG).nodesets for zone in each.zones}
    if args.tpus:
        columns = ("name", "zone", "accelerator_type", "tier", "state")
        rows = [[tpu[column] for column in columns] for tpu in cloud.tpus()]
        output.print_table(("TPU", "ZONE", "TYPE", "TIER", "STATE"), rows)
    elif args.preempt:
        cloud.preempt(args.preempt, notice=shell.PREEMPTION_NOTICE)
        print(f"{args.preempt} has notice, and goes in {shell.PREEMPTION_NOTICE} s")
    elif args.stockout:
        if unused := sorted(set(args.stockout) - zones):
            raise UsageError(f"no nodeset uses {unused[0]}; they use {', '.join(sorted(zones))}")
        for zone in args.stockout:
            cloud.set_capacity(zone, 0)
        print(f"no capacity in {', '.join(args.stockout)}, until --restore")
    elif args.outage:
        cloud.set_outage(True)
        print("the API is down, until --restore")
    else:
        cloud.clear_faults()
        for zone in zones:
            cloud.set_capacity(zone, None)
        print("the API is up, and every zone has capacity")
