"""Compare Slurm, the cloud and the cache, and repair whatever has drifted.

It makes one pass and never waits for a slice to boot. With --watch it is the cluster's keeper.
Each pass ends by writing the Prometheus textfile.

examples:
  slurm-tpu reconcile --dry-run     what would be done, and why
  slurm-tpu reconcile               do it
  slurm-tpu reconcile --watch       a pass every 15 s, as the systemd unit runs it
"""

import argparse
import logging
import sys
import time
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import msgspec

from slurm_tpu.cli import output
from slurm_tpu.cli.arguments import seconds
from slurm_tpu.cli.fallback import load_and_remember, load_or_recall
from slurm_tpu.cli.folders import guess_folders
from slurm_tpu.cli.keeper import Keeper, Report
from slurm_tpu.config.load import load_config
from slurm_tpu.config.locate import find_config
from slurm_tpu.config.model import Config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.errors import UsageError
from slurm_tpu.reports import words
from slurm_tpu.slurm.rendered import read_rendered
from slurm_tpu.slurm.siteconf import find_slurm_conf
from slurm_tpu.state import lastconfig

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print each action, and do none")
    add("--watch", action="store_true", help="keep making passes")
    add("--interval", type=seconds, default=15, metavar="SECONDS", help="for --watch (default 15)")
    add("--no-cap", action="store_true", help="lift the cap on inferred deletions in a pass")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    if args.watch:
        return _watch(path, args)
    config, broken = _load(path, args.dry_run)
    with output.progress("reconciling"):
        report = Keeper(config, args.dry_run, args.no_cap).one_pass(
            "the config is broken, so the last valid one is used, for releasing only"
            if broken
            else ""
        )
    if args.json:
        output.print_json(report)
    else:
        if not report.actions and not report.errors:
            print("nothing to do")
        _print(report, Report())
    for error in report.errors:
        output.warn(error)
    if broken:
        raise broken
    return int(bool(report.errors))


def _load(path: Path, dry_run: bool) -> tuple[Config, ConfigError | None]:
    """The config, or else the last valid one and why: a typo must not keep a TPU billed."""
    try:
        return load_config(path) if dry_run else load_and_remember(path), None
    except ConfigError as error:
        if last := lastconfig.recall(Path(_guess_state_dir(path))):
            return last, error
        raise


def _guess_state_dir(path: Path) -> str:
    return guess_folders(path, read_rendered(find_slurm_conf())).state_dir


def _watch(path: Path, args: argparse.Namespace) -> int:
    """Outlives any failure, a broken config included, as long as there was once a valid one."""
    keeper, before = None, Report()
    state_dir = _guess_state_dir(path)
    while True:
        due = time.monotonic() + args.interval
        loaded = load_or_recall(path, keeper.config.state_dir if keeper else state_dir)
        if loaded.config and (keeper is None or loaded.config != keeper.config):
            if keeper:
                keeper.close()
            keeper = Keeper(loaded.config, args.dry_run, args.no_cap)
        if keeper is None:
            raise UsageError(loaded.broken)
        keeper.stand_watch()
        report = keeper.one_pass(loaded.broken)
        if args.json:
            print(msgspec.json.encode(report).decode(), flush=True)
        else:
            _print(report, before)
        for error in report.errors:
            if error not in before.errors:
                log.error("%s", error)
                output.warn(error)
        before = report
        time.sleep(max(0, due - time.monotonic()))


def _print(report: Report, before: Report) -> None:
    """Of the notes, only those that are new."""
    if report.actions:
        headers = ["SLICE", "WOULD" if report.dry_run else "ACTION", "ON", "REASON"]
        output.print_table(headers, [astuple(deed) for deed in report.actions])
    said = set(before.notes)
    slices = defaultdict(list)
    for note in report.notes:
        if note not in said:
            slices[note.note].append(note.slice)
    for text, names in slices.items():
        print(f"note: {words.first_of(names)}: {text}")
    sys.stdout.flush()
