"""Write the Slurm side of the configuration, and say which lines to add to your own files.

Reads slurm.conf, so that each cluster-wide setting keeps your values. Never changes a file of
yours, and needs neither the cloud nor a running Slurm. Run it again after each change to the
config or to slurm.conf, and after upgrading Slurm.

Writes nothing if the config or one of your Slurm settings has what `check` calls an error. It also
writes nothing if restarting slurmctld on the new files would stop a daemon or cost jobs, such as
jobs whose nodes or partition are no longer in the config.

examples:
  slurm-tpu render                                   write beside slurm.conf
  slurm-tpu render --out /tmp/try                    look first
  slurm-tpu render --out pkg --install-dir /etc/slurm --slurm-version 24.11
"""

import argparse
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.checks.finding import Level
from slurm_tpu.checks.render import RenderPlan, plan_render
from slurm_tpu.cli import output
from slurm_tpu.cli.folders import slurm_user
from slurm_tpu.config import load
from slurm_tpu.config.load import load_config
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.hosts import link
from slurm_tpu.slurm import site_conf, version
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.words import printable


@dataclass(frozen=True)
class _Remark:
    """A finding under the keys that `render --json` gives it."""

    severity: Level
    message: str
    fix: str


@dataclass(frozen=True)
class _Report:
    slurm_version: str
    slurm_conf: str
    written: list[str]
    unchanged: list[str]
    changes: list[install.Change]
    steps: list[install.ManualStep]
    warnings: list[_Remark]
    notes: list[_Remark]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="where to write; default: beside slurm.conf")
    add("--slurm-conf", metavar="FILE", help="default: $SLURM_CONF, or /etc/slurm/slurm.conf")
    add("--slurm-version", metavar="YY.MM", help="default: what `slurmctld -V` says")
    add(
        "--programs",
        metavar="DIR",
        help="the folder that holds slurm-tpu-resume or resume.py; default: as installed",
    )
    add("--install-dir", metavar="DIR", help="where the files will end up; default: --out")
    add("--force", action="store_true", help="write despite errors and risks to jobs or daemons")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config_path = load.find_config(args.config)
    config = load_config(config_path)
    slurm_conf = _absolute(args.slurm_conf or site_conf.find_slurm_conf())
    if args.slurm_conf and not slurm_conf.exists():
        raise UsageError(f"--slurm-conf: there is no file {slurm_conf}")
    if args.slurm_version is None:
        slurm = version.detect_version(config.slurm.bin_dir)
    else:
        slurm = version.parse_version(args.slurm_version)
    out = _absolute(args.out or slurm_conf.parent)
    target = Target(
        config=config,
        files=install.read_site_files(slurm_conf),
        version=slurm or version.OLDEST,
        programs=install.find_programs(args.programs),
        folder=_absolute(args.install_dir or out),
    )
    may_run = slurm_conf.exists() and (args.slurm_version is None or target.site.our_include)
    client = SlurmClient(config.slurm.bin_dir, slurm_conf) if may_run else None
    plan = plan_render(target, config_path, out, client, force=args.force)
    copied = copy_key(plan)
    written = install.write_files(out, plan.files) if plan.files else []
    if plan.refusal:
        raise plan.refusal
    remarks = [_Remark(each.level, each.message, each.fix) for each in plan.findings]
    if slurm is None:
        message = f"no slurmctld answered, so this is for Slurm {version.spell(target.version)}"
        remarks.insert(0, _Remark(Level.WARNING, message, "pass --slurm-version"))
    report = _Report(
        slurm_version=version.spell(target.version),
        slurm_conf=str(slurm_conf),
        written=[*(str(out / name) for name in written), *copied],
        unchanged=[str(out / name) for name in plan.files if name not in written],
        changes=install.setting_changes(plan.target),
        steps=install.manual_steps(plan.target),
        warnings=[each for each in remarks if each.severity is not Level.NOTE],
        notes=[each for each in remarks if each.severity is Level.NOTE],
    )
    if args.json:
        output.print_json(report)
    else:
        _print(report)
    return 0


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def copy_key(plan: RenderPlan) -> list[str]:
    """Gives SlurmUser its copy of the key, and returns that path if the copy has changed."""
    target = plan.target
    if plan.in_place and not plan.copies_munge_key:
        with suppress(OSError):  # only root can, and only a rotation of slurm.key needs it
            link.make_key_folder(slurm_user(target.site.path))
    if not plan.copies_munge_key:
        return []
    source = Path(target.config.slurm.munge_key)
    try:
        changed = link.copy_munge_key(source, slurm_user(target.site.path))
    except OSError as error:
        if not plan.needs_munge_key:
            return []  # `check` and `status` say that chip use is unknown
        raise Error(
            f"nothing was written, as {source} cannot be copied to {link.MUNGE_KEY_COPY} for hosts:"
            f" {error.strerror}.\nUse sudo, and set slurm.munge_key if the key is elsewhere."
        ) from None
    return [str(link.MUNGE_KEY_COPY)] if changed else []


def print_changes(changes: list[install.Change]) -> None:
    if changes:
        print("\nThese override your settings, or Slurm's defaults:")
    for change in changes:
        print(f"  {change.key}={printable(change.new)} (was {_old_value(change)})")
        print(f"      {change.why}")


def _old_value(change: install.Change) -> str:
    if change.where:
        return printable(change.old)
    return f"Slurm's default, {change.old}" if change.old else "not set"


def _print(report: _Report) -> None:
    print(f"Rendered for Slurm {report.slurm_version}:")
    for label, paths in (("wrote    ", report.written), ("unchanged", report.unchanged)):
        for path in paths:
            print(f"  {label} {path}")
    print_changes(report.changes)
    for step in report.steps:
        print(f"\nTo do: {step.lack}.\nIn {step.file}, {step.action}:\n  {step.line}")
    if report.steps or report.written:
        print("\nThen restart slurmctld, and the slurmd of your own nodes.")
    else:
        print("\nEverything is in place.")
    for note in report.notes:
        output.warn(printable(f"note: {note.message}; {note.fix}"))
    for warning in report.warnings:
        output.warn(printable(f"warning: {warning.message}; {warning.fix}"))
