"""Take slurm-tpu off this controller, and leave your Slurm files as they were.

It refuses while a TPU is left or may be, and while a job needs a TPU node. It shows each change and
asks first, and puts the files back if slurmctld does not return. It also undoes a set-up by hand.
The config, state_dir, log_dir and all that the cloud script made stay.

examples:
  sudo slurm-tpu destroy                first remove the TPUs
  sudo slurm-tpu uninstall --dry-run
  sudo slurm-tpu uninstall
"""

import argparse
import shutil
from functools import partial

from slurm_tpu.cli import output, plan_text
from slurm_tpu.config.load import find_config
from slurm_tpu.hosts import link
from slurm_tpu.install import journal, pause, removal, systemd, units
from slurm_tpu.install.journal import Journal
from slurm_tpu.install.plan import Controller, find_controller
from slurm_tpu.install.removal import UninstallPlan

_KEY_FOLDER = link.MUNGE_KEY_COPY.parent


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="show the changes, and make none")
    add("--yes", "-y", action="store_true", help="do not ask")
    add("--force", action="store_true", help="go on even if the cloud or Slurm cannot be read")


def run(args: argparse.Namespace) -> int:
    plan_text.require_root("uninstall")
    controller = find_controller(find_config(args.config))
    plan = removal.plan_uninstall(controller)
    if not plan.edits and not _KEY_FOLDER.exists():
        print("slurm-tpu is not installed here.")
        return 0
    _print(plan)
    if not args.force:
        controller.slurmctld.refuse_if_silent()
    with output.progress("looking for TPUs and jobs"):
        removal.refuse_if_in_use(controller, force=args.force)
    if args.dry_run:
        return 0
    with journal.locked() as record:
        if not args.yes:
            plan_text.ask()
        with output.progress("uninstalling"):
            return _carry_out(controller, plan, record, force=args.force)


def _carry_out(controller: Controller, plan: UninstallPlan, record: Journal, *, force: bool) -> int:
    with pause.paused(controller, force=force):
        removal.refuse_if_in_use(controller, force=force)
        verify = partial(removal.verify_no_lines, controller.target)
        controller.slurmctld.change(record, plan.line_edits, verify, plan.restarts_slurmctld)
    steps = plan_text.steps_on_other_machines(controller, plan.edits, "uninstall")
    if removal.is_still_loaded(controller):
        again = "restart the slurmctld that is in control, and run `sudo slurm-tpu uninstall` again"
        print("\nOur lines are out, but slurmctld still uses our files.")
        plan_text.print_steps([again, *steps])
        return 1
    units.disable()
    record.make(plan.file_edits)
    record.finish()
    if systemd.is_running():
        systemd.systemctl("daemon-reload")
    else:
        steps.append("stop `slurm-tpu reconcile --watch`, if it runs")
    if _KEY_FOLDER.exists():
        shutil.rmtree(_KEY_FOLDER)
    plan_text.print_done(record)
    plan_text.print_steps(steps)
    return 0


def _print(plan: UninstallPlan) -> None:
    plan_text.print_edits(plan.line_edits)
    if plan.restarts_slurmctld:
        print(plan_text.RESTART)
    plan_text.print_edits(plan.file_edits)
    if _KEY_FOLDER.exists():
        print(f"remove {_KEY_FOLDER}, with its copies of Slurm's key")
