"""Set slurm-tpu up on this controller, or bring it up to date after an edit or an upgrade.

It makes the folders, renders, adds its lines to your Slurm files, restarts slurmctld, starts the
reconciler and runs `check`. It shows each change and asks first, and puts the files back if
slurmctld does not return. Only what is out of date is changed or restarted.

It changes nothing in Google Cloud, but prints a script that does.

examples:
  slurm-tpu install --dry-run           only show the changes and the script
  sudo slurm-tpu install
  slurm-tpu print cloud-script          only the script
"""

import argparse
import os
import sys
from pathlib import Path

from slurm_tpu.checks.finding import Level
from slurm_tpu.cli import output, plan_text
from slurm_tpu.cli.commands import render
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.config.load import find_config
from slurm_tpu.errors import Error
from slurm_tpu.install import edits, journal, pause, units
from slurm_tpu.install.cloud_script import cloud_script, read_facts
from slurm_tpu.install.journal import Journal
from slurm_tpu.install.plan import (
    Controller,
    InstallPlan,
    find_controller,
    installed_lines,
    plan_install,
    try_as_slurm_user,
    verify_lines,
)
from slurm_tpu.slurm.render.install import Change, setting_changes
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.state.files import Heartbeat
from slurm_tpu.words import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="show the changes, and make none")
    add("--yes", "-y", action="store_true", help="do not ask")
    add("--force", action="store_true", help="go on despite errors and risks to jobs or daemons")


def run(args: argparse.Namespace) -> int:
    config_path = find_config(args.config)
    if args.dry_run:
        controller = find_controller(config_path)
        if os.geteuid() == 0:
            try_as_slurm_user(controller)
        _print(controller, plan_install(controller, force=args.force))
        return 0
    plan_text.require_root("install")
    with journal.locked() as record:
        controller, plan = _agreed_plan(config_path, args)
        _carry_out(controller, plan, record)
    return _conclude(controller, plan)


def _agreed_plan(config_path: Path, args: argparse.Namespace) -> tuple[Controller, InstallPlan]:
    controller = find_controller(config_path)
    try_as_slurm_user(controller)
    shown = plan_install(controller, force=args.force)
    _print(controller, shown)
    if args.yes or not shown.changes_anything:
        return controller, shown
    plan_text.ask()
    # While the question waited, a job may have arrived that the restart would cost.
    controller = find_controller(config_path)
    if plan_install(controller, force=args.force).edits != shown.edits:
        raise Error("nothing was changed, as the files were edited meanwhile; run this again")
    return controller, shown


def _carry_out(controller: Controller, plan: InstallPlan, record: Journal) -> None:
    for folder in plan.folders:
        edits.make_folder(folder, controller.user.owner)
    render.copy_key(plan.render)
    with output.progress("installing"):
        controller.slurmctld.change(
            record, plan.edits, lambda: verify_lines(plan.render.target), plan.restarts_slurmctld
        )
        if plan.units:
            plan.units.enable()
        if plan.restarts_reconciler:
            units.restart_reconciler(Heartbeat(shared_folder(controller.config.state_dir)))
        pause.end(controller)
    if plan.changes_anything:
        plan_text.print_done(record)


def _conclude(controller: Controller, plan: InstallPlan) -> int:
    """Runs `check`, unless it could only fail, and lists what is left for the admin to do."""
    user, steps, status = controller.user, [], 0
    check = f"`sudo -u {user.name} slurm-tpu check`"
    if plan.slurm_edits and not plan.restarts_slurmctld:
        steps.append(f"restart slurmctld, which systemd does not run here, and then run {check}")
    else:
        print(f"\nChecking, as {user.name}:")
        sys.stdout.flush()
        if status := int(bool(user.slurm_tpu("check", capture=False).returncode)):
            steps.append(
                f"run the script of `slurm-tpu print cloud-script` if you have not, "
                f"fix any other errors, and run {check}"
            )
    if not plan.units:
        steps.append(f"start or restart `{user.program} reconcile --watch`, as {user.name}")
    plan_text.print_steps(
        [*steps, *plan_text.steps_on_other_machines(controller, plan.slurm_edits, "install")]
    )
    return status


def _print_cloud_script(controller: Controller) -> None:
    print("This script prepares Google Cloud. `slurm-tpu print cloud-script` prints it alone.\n")
    config = controller.config
    print(cloud_script(config, read_facts(config, controller.target.site)))


def _new_overrides(target: Target) -> list[Change]:
    """Returns the overrides that the admin has not agreed to in an earlier install."""
    agreed = {line.partition("=")[0] for line in installed_lines(target)}
    return [change for change in setting_changes(target) if change.key not in agreed]


def _print(controller: Controller, plan: InstallPlan) -> None:
    """Prints the cloud script first, as it is long, and the question is about what follows it."""
    _print_cloud_script(controller)
    print("On this controller:\n")
    for folder in plan.folders:
        print(f"make {folder}, for {controller.user.name}")
    plan_text.print_edits(plan.edits)
    if plan.restarts_slurmctld:
        print(plan_text.RESTART if controller.slurmctld.service.active else "start slurmctld")
    if plan.restarts_reconciler:
        print(f"start or restart {units.RECONCILER}")
    if plan.slurm_edits:
        render.print_changes(_new_overrides(plan.render.target))
    if not plan.changes_anything:
        print("Everything is in place.")
    for finding in plan.render.findings if plan.slurm_edits else ():
        level = "note" if finding.level is Level.NOTE else "warning"
        output.warn(printable(f"{level}: {finding.message}; {finding.fix}"))
