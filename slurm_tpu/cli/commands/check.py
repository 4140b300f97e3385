"""Find every problem at once, each with its fix, before any money is spent.

Run it on the controller, as the Slurm user or root. Only --live creates anything.

examples:
  slurm-tpu check --offline           the config alone
  slurm-tpu check                     also Slurm, the state folder, the reconciler and the cloud
  slurm-tpu check --live pod          also run one real job, and see its slice released
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from slurm_tpu.cli import output
from slurm_tpu.cli.checks import trial
from slurm_tpu.cli.checks.cloud import check_cloud
from slurm_tpu.cli.checks.compute import check_compute
from slurm_tpu.cli.checks.controller import check_controller, check_reconciler
from slurm_tpu.cli.checks.findings import Finding, Level, error, ok
from slurm_tpu.cli.checks.jobs import check_jobs
from slurm_tpu.cli.checks.offline import check_config
from slurm_tpu.cli.checks.pools import check_pools
from slurm_tpu.cli.checks.service import check_service
from slurm_tpu.cli.checks.warm import check_warm_start
from slurm_tpu.cli.wiring import real_backends, real_ports
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.driver.observe import ReadOnlyObserver
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.client import SlurmClient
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
    nodeset = _nodeset_to_try(config, args.live) if args.live else None
    findings = _shown(_findings(config, path, offline=args.offline), args)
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


def _findings(config: Config, path: Path, *, offline: bool) -> Iterator[Finding]:
    yield ok("config", f"{path} is valid")
    yield from check_config(config)
    if offline:
        yield from check_pools(config, None)
    else:
        site = yield from check_controller(config, path)
        yield from check_warm_start(config, check_reconciler(config, time.time()).level is Level.OK)
        yield from check_jobs(config) if site else ()
        tpu_api = connect(config.endpoints)
        yield from check_cloud(config, tpu_api, site)
        yield from check_compute(config, connect_compute(config.endpoints), tpu_api, site)
        yield from check_pools(config, tpu_api)
        yield from (
            check_service(ReadOnlyObserver(config, site, real_ports(config)).observe())
            if site
            else ()
        )


def _nodeset_to_try(config: Config, name: str) -> Nodeset:
    nodesets = {nodeset.name: nodeset for nodeset in config.nodesets}
    if name not in nodesets:
        raise UsageError(f"--live: there is no nodeset {name!r}; choose from {', '.join(nodesets)}")
    if not config.tpu:
        raise UsageError("--live creates a TPU, which needs `tpu: true` in the config")
    return nodesets[name]


def _trial(config: Config, nodeset: Nodeset, *, ask: bool) -> Iterator[Finding]:
    if ask and not output.confirm(trial.question(config, nodeset)):
        yield error("live", "no job was run, as you declined")
        return
    slurm = SlurmClient(config.slurm.bin_dir)
    slice_ = trial.sleeping_slice(config, nodeset, slurm)
    if slice_ is None:
        fix = "wait for one, or raise node_count_dynamic_max"
        yield error("live", f"no dynamic slice of {nodeset.name} is asleep and in service", fix)
        return
    yield from trial.run_trial(config, slice_, slurm, real_backends(config.endpoints))


def _shown(source: Iterable[Finding], args: argparse.Namespace) -> list[Finding]:
    """Print each finding as it arrives, since some take a while, and return them all."""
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
