"""Find every problem at once, each with its fix, before any money is spent.

examples:
  slurm-tpu check --offline           the config alone
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from slurm_tpu.cli import output
from slurm_tpu.cli.checks.findings import Finding, Level, error, ok
from slurm_tpu.cli.checks.offline import check_config
from slurm_tpu.config.load import load_config
from slurm_tpu.config.locate import find_config
from slurm_tpu.config.model import Config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.core.text import printable

_STYLES = {Level.OK: "green", Level.NOTE: "cyan", Level.WARNING: "yellow", Level.ERROR: "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--offline", action="store_true", help="check the config alone")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    try:
        config = load_config(path)
    except ConfigError as broken:
        if args.json:
            _print_json([error(each.where, each.cause, each.fix) for each in broken.problems])
        raise
    findings = _report(_findings(config, path, args), as_json=args.json)
    return 0 if _passed(findings) else 1


def _findings(config: Config, path: Path, args: argparse.Namespace) -> Iterator[Finding]:
    yield ok("config", f"{path} is valid")
    yield from check_config(config)


def _report(source: Iterable[Finding], *, as_json: bool) -> list[Finding]:
    """Prints each finding as it arrives, since the later ones take a while."""
    console = Console(soft_wrap=True)
    findings = []
    for finding in source:
        findings.append(finding)
        if not as_json:
            console.print(_lines(finding))
    if as_json:
        _print_json(findings)
    else:
        counts = Counter(finding.level for finding in findings)
        print(f"errors: {counts[Level.ERROR]}, warnings: {counts[Level.WARNING]}")
    return findings


def _lines(finding: Finding) -> Text:
    level = (f"{finding.level.value:<8}", _STYLES[finding.level])
    fix = f"\n{'':<8}fix: {printable(finding.fix)}" if finding.fix else ""
    return Text.assemble(level, printable(f"{finding.subject}: {finding.message}"), fix)


def _print_json(findings: list[Finding]) -> None:
    output.print_json({"ok": _passed(findings), "findings": findings})


def _passed(findings: list[Finding]) -> bool:
    return all(finding.level is not Level.ERROR for finding in findings)
