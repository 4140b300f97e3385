"""Write the Slurm side of the configuration, and say which lines to add to your own files.

Reads slurm.conf, so that each cluster-wide setting keeps your values. Never changes a file of
yours, and needs neither the cloud nor a running Slurm. Run it again after each change to the
config or to slurm.conf, and after upgrading Slurm.

Writes nothing if the config or one of your Slurm settings has what `check` calls an error. Nor
does it if restarting slurmctld on the new files would stop a daemon or cost jobs, as when their
nodes or their partition are no longer in the config.

examples:
  slurm-tpu render                                   write beside slurm.conf
  slurm-tpu render --out /tmp/try                    look first
  slurm-tpu render --out pkg --install-dir /etc/slurm --slurm-version 24.11
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from slurm_tpu.cli import output
from slurm_tpu.cli.checks.findings import Level
from slurm_tpu.cli.checks.offline import check_config
from slurm_tpu.cli.folders import slurm_user
from slurm_tpu.config import load
from slurm_tpu.config.load import load_config
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.hosts import keys
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.conf.checks import blocks, hazards, lost_jobs
from slurm_tpu.slurm.conf.checks.refusals import refusals
from slurm_tpu.slurm.conf.findings import ConfFinding, Severity
from slurm_tpu.slurm.render import guard, install, manual_steps
from slurm_tpu.slurm.render.files import render
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.words import printable


@dataclass(frozen=True)
class RenderReport:
    slurm_version: str
    slurm_conf: str
    written: list[str]
    unchanged: list[str]
    changes: list[manual_steps.Change]
    steps: list[manual_steps.ManualStep]
    warnings: list[ConfFinding]
    notes: list[ConfFinding]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="where to write; default: beside slurm.conf")
    add("--slurm-conf", metavar="FILE", help="default: $SLURM_CONF, or /etc/slurm/slurm.conf")
    add("--slurm-version", metavar="YY.MM", help="default: what `slurmctld -V` says")
    add(
        "--programs",
        metavar="DIR",
        help="holds slurm-tpu-resume and its siblings, or resume.py and its; default: as installed",
    )
    add("--install-dir", metavar="DIR", help="where the files will end up; default: --out")
    add("--force", action="store_true", help="write despite errors, and lost jobs or daemons")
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
    os.environ["SLURM_CONF"] = str(slurm_conf)  # so that Slurm's commands follow --slurm-conf
    may_run = slurm_conf.exists() and (args.slurm_version is None or target.site.our_include)
    client = SlurmClient(config.slurm.bin_dir) if may_run else None
    target, risks = blocks.choose_for_daemons(target, client)
    faults = [*_config_errors(target), *hazards.file_hazards(target)]
    errors = [each for each in faults if each.severity == "error"]
    if errors and not args.force:
        _refuse(refusals(target), errors)
    files = render(target)
    refuse = not args.force and _replaces_installed(target, out, files)
    if refuse:
        _require_topology_step(target, out, files)
    findings = [
        *_daemon_findings(target, risks, refuse=refuse),
        *blocks.advice(target),
        *_job_warnings(target, refuse=refuse),
        *_site_warnings(target, config_path, version_known=slurm is not None),
        *_access_warnings(target),
        *_jobs_with_no_switch_count(target),
        *_first_job_images(target),
        *faults,
    ]
    copied = _copy_munge_key(target) if _must_copy_munge_key(target, out, client) else []
    written = install.write_files(out, files)
    report = RenderReport(
        slurm_version=version.spell(target.version),
        slurm_conf=str(slurm_conf),
        written=[*(str(out / name) for name in written), *copied],
        unchanged=[str(out / name) for name in files if name not in written],
        changes=manual_steps.changes(target),
        steps=manual_steps.steps(target),
        warnings=[each for each in findings if each.severity != "note"],
        notes=[each for each in findings if each.severity == "note"],
    )
    if args.json:
        output.print_json(report)
    else:
        _print(report)
    return 0


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _config_errors(target: Target) -> Iterator[ConfFinding]:
    for finding in check_config(target.config):
        if finding.level is Level.ERROR:
            yield ConfFinding("error", f"{finding.subject}: {finding.message}", finding.fix)


def _refuse(unforceable: list[ConfFinding], errors: list[ConfFinding]) -> NoReturn:
    """Raise UsageError with every fault, so that one round of edits can mend them all."""
    found = (f"{each.message}; {each.fix}" for each in (*unforceable, *errors))
    lines = "".join(f"  {printable(line)}\n" for line in found)
    way_out = "" if unforceable else ", or pass --force"
    raise UsageError(
        f"nothing was written, because of these errors:\n{lines}Fix them and render again{way_out}."
    )


def _installs(target: Target, out: Path) -> bool:
    return os.path.realpath(out) == os.path.realpath(target.site.path.parent)


def _replaces_installed(target: Target, out: Path, files: dict[str, str]) -> bool:
    """Whether writing `files` to `out` changes the slurm-tpu.conf that slurmctld reads."""
    return _installs(target, out) and target.files.last_render != files[site_conf.CONF_FILE]


def _must_copy_munge_key(target: Target, out: Path, client: SlurmClient | None) -> bool:
    """Whether this controller dials hosts with a munge key. With `auth`, only private files ask."""
    if not _installs(target, out) or "slurm" in target.site.plugins("AuthType"):
        return False
    if target.config.auth.handed_over:
        return True
    try:
        return client is not None and client.site().needs_link(target.config.auth)
    except SlurmError:
        return False


def _copy_munge_key(target: Target) -> list[str]:
    """Gives SlurmUser its copy of the key, and returns that path if the copy has changed."""
    source = Path(target.config.slurm.munge_key)
    try:
        changed = keys.copy_munge_key(source, slurm_user())
    except OSError as error:
        raise Error(
            f"nothing was written, as {source} cannot be copied to {keys.MUNGE_KEY_COPY} for hosts:"
            f" {error.strerror}.\nRender as root, and set slurm.munge_key if the key is elsewhere."
        ) from None
    return [str(keys.MUNGE_KEY_COPY)] if changed else []


def _daemon_findings(target: Target, risks: list[str], *, refuse: bool) -> list[ConfFinding]:
    if risks and refuse and target.blocks:
        lines = "".join(f"  {risk}\n" for risk in risks)
        raise Error(
            f"nothing was written, as slurm.topology: block would stop daemons:\n{lines}"
            "Upgrade them first, set slurm.topology: tree, or pass --force."
        )
    severity: Severity = "warning" if target.blocks else "note"
    return [ConfFinding(severity, f"with blocks, {risk}", "upgrade it") for risk in risks]


def _require_topology_step(target: Target, out: Path, files: dict[str, str]) -> None:
    """Raise Error if the site's topology has to change first, and write only what that takes."""
    if step := blocks.step_due_first(target):
        needed = (site_conf.TOPOLOGY_YAML_FILE, site_conf.TOPOLOGY_FILE)
        name = next(name for name in needed if name in files)
        install.write_files(out, {name: files[name]})
        raise Error(
            f"only {name} was written, as slurmctld cannot take the rest while {step.lack}.\n"
            f"In {step.file}, {step.action}:\n  {step.line}\nThen render again."
        )


def _job_warnings(target: Target, *, refuse: bool) -> list[ConfFinding]:
    """Warn of the jobs that the restart would cost. With `refuse`, raise Error instead."""
    if target.site.our_include is None:
        return []  # Slurm has none of our nodes yet
    try:
        risks = lost_jobs.jobs_at_risk(target, SlurmClient(target.config.slurm.bin_dir))
    except SlurmError as failure:
        return list(_unchecked_removals(target, failure))
    if risks and refuse:
        lines = "".join(f"  {printable(risk)}\n" for risk in risks)
        raise Error(
            f"nothing was written, as restarting slurmctld on this render would cost jobs:\n{lines}"
            "Undo the edit until those jobs end, cancel them, or pass --force."
        )
    return [
        ConfFinding("warning", risk, "let them end before restarting slurmctld") for risk in risks
    ]


def _unchecked_removals(target: Target, failure: SlurmError) -> Iterator[ConfFinding]:
    """Warn of nodes that this render removes, when Slurm could not be asked about their jobs.

    A stopped slurmctld keeps its jobs, and ends those on removed nodes when it starts.
    """
    installed = site_conf.read_rendered(target.site.path)
    if installed and (removed := installed.nodes.difference(target.nodes)):
        names = hostlist.fold(sorted(removed, key=lambda name: (len(name), name)))
        message = f"this removes {names}, and Slurm did not say whether they have jobs ({failure})"
        yield ConfFinding("warning", message, "any that they have will end as NODE_FAIL")


def _site_warnings(target: Target, config_path: Path, version_known: bool) -> Iterator[ConfFinding]:
    slurm_conf = target.site.path
    if not version_known:
        message = f"no slurmctld answered, so this is for Slurm {version.spell(target.version)}"
        yield ConfFinding("warning", message, "pass --slurm-version")
    if not slurm_conf.exists():
        message = (
            f"there is no {slurm_conf}, so none of your settings is merged "
            "and none of your nodes has a switch"
        )
        yield ConfFinding("warning", message, "pass --slurm-conf before using these files")
    if os.path.realpath(target.folder) != os.path.realpath(slurm_conf.parent):
        message = f"Slurm looks for included files in {slurm_conf.parent}"
        yield ConfFinding(
            "warning", message, f"render with --out {slurm_conf.parent} to install them"
        )
    beside = slurm_conf.with_name(load.FILE_NAME)
    found = beside if beside.exists() else load.DEFAULT_PATH
    if os.path.realpath(found) != os.path.realpath(config_path):
        message = f"slurmctld's programs will not find the config at {config_path}"
        yield ConfFinding("warning", message, f"move it to {beside}, or link it there")


def _access_warnings(target: Target) -> Iterator[ConfFinding]:
    """Warn of paths closed to SlurmUser: slurmctld would then turn power saving off."""
    user = target.site.get("SlurmUser") or "root"
    for path in (Path(target.programs.resume), target.folder):
        if closed := install.barrier(path, user):
            message = f"{closed} is closed to the SlurmUser {user}, who needs {path}"
            yield ConfFinding("warning", message, "install it where that user can reach it")


def _jobs_with_no_switch_count(target: Target) -> Iterator[ConfFinding]:
    """Warn that queued jobs could split a slice: the guard gives --switches=1 only to new ones."""
    installed = target.files.last_render
    turns_optional = target.topology_is_optional and installed and "TopoOptional" not in installed
    if turns_optional and target.has_multi_host and not target.blocks:
        message = "under TopoOptional, a TPU job that is already queued could split a slice"
        fix = "before the restart, run `scontrol update jobid=JOB switches=1` on each"
        yield ConfFinding("warning", message, fix)


def _first_job_images(target: Target) -> Iterator[ConfFinding]:
    """Warn when this render opens a nodeset that Slurm already has to --container."""
    installed = install.text_if_any(target.folder / site_conf.GUARD_FILE)
    if installed and (names := guard.gaining_job_images(target, installed)):
        message = f"any TPU of {', '.join(names)} that is already up fails jobs with --container"
        yield ConfFinding("warning", message, "restart slurmctld once `status` shows no rollout")


def _old_value(change: manual_steps.Change) -> str:
    if change.where:
        return printable(change.old)
    return f"Slurm's default, {change.old}" if change.old else "not set"


def _print(report: RenderReport) -> None:
    print(f"Rendered for Slurm {report.slurm_version}:")
    for label, paths in (("wrote    ", report.written), ("unchanged", report.unchanged)):
        for path in paths:
            print(f"  {label} {path}")
    if report.changes:
        print("\nThese override your settings, or Slurm's defaults:")
    for change in report.changes:
        print(f"  {change.key}={printable(change.new)} (was {_old_value(change)})")
        print(f"      {change.why}")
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
