"""Find every problem at once, each with its fix, before any money is spent.

Run it on the controller, as the Slurm user or root. Only --live creates anything.

examples:
  slurm-tpu check --offline           the config alone
  slurm-tpu check                     also Slurm, the state folder, the reconciler and the cloud
  slurm-tpu check --live pod          also run one real job, and see its slice released
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from slurm_tpu.checks.finding import Finding, Level, error
from slurm_tpu.checks.run import check_cluster, check_offline
from slurm_tpu.checks.trial import run_trial, trial_nodeset, trial_question
from slurm_tpu.cli import output
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cli.wiring import real_backends, real_ports
from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.model.site import Site
from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.reports.partial_snapshot import PartialSnapshot
from slurm_tpu.words import printable

_STYLES = {Level.OK: "green", Level.NOTE: "cyan", Level.WARNING: "yellow", Level.ERROR: "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--offline", action="store_true", help="check the config alone")
    depth.add_argument("--live", metavar="NODESET", help="then run one real job, which is billed")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask before --live")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    try:
        config = load_config(path)
    except ConfigError as broken:
        if args.json:
            _print_json([error(each.where, each.cause, each.fix) for each in broken.problems])
        raise
    nodeset = trial_nodeset(config, args.live) if args.live else None
    check = check_offline if args.offline else _check_cluster
    findings = _shown(check(config, path), args)
    if nodeset and _passed(findings):
        findings += _shown(_trial(config, nodeset, ask=not args.yes), args)
    elif nodeset:
        findings += _shown([error("live", "no job was run", "fix the errors above first")], args)
    if args.json:
        _print_json(findings)
    else:
        counts = Counter(finding.level for finding in findings)
        print(f"errors: {counts[Level.ERROR]}, warnings: {counts[Level.WARNING]}")
    return 0 if _passed(findings) else 1


def _check_cluster(config: Config, path: Path) -> Iterable[Finding]:
    def observe(site: Site) -> PartialSnapshot:
        return ReadOnlyObserver(config, site, real_ports(config)).observe()

    return check_cluster(config, path, shared_folder, observe)


def _trial(config: Config, nodeset: Nodeset, *, ask: bool) -> Iterable[Finding]:
    if ask and not output.confirm(trial_question(config, nodeset)):
        return [error("live", "no job was run, as you declined")]
    return run_trial(config, nodeset, real_backends(config.endpoints), output.progress)


def _shown(source: Iterable[Finding], args: argparse.Namespace) -> list[Finding]:
    """Prints each finding as it arrives, since some checks are slow, and returns them all."""
    console = Console(soft_wrap=True, quiet=args.json)
    findings = []
    for finding in source:
        console.print(_lines(finding))
        findings.append(finding)
    return findings


def _lines(finding: Finding) -> Text:
    level = (f"{finding.level.value:<8}", _STYLES[finding.level])
    fix = f"\n{'':<8}fix: {printable(finding.fix)}" if finding.fix else ""
    return Text.assemble(level, printable(f"{finding.subject}: {finding.message}"), fix)


def _print_json(findings: list[Finding]) -> None:
    output.print_json({"ok": _passed(findings), "findings": findings})


def _passed(findings: list[Finding]) -> bool:
    return all(finding.level is not Level.ERROR for finding in findings)
