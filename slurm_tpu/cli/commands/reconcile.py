"""Compare Slurm, the cloud and the cache, and repair whatever has drifted.

It makes one pass and never waits for a slice to boot. With --watch it makes one after
another, and between them follows the slices that are waking or being released, and looks for
preemptions. Each pass ends by writing the Prometheus textfile.

examples:
  slurm-tpu reconcile --dry-run     what would be done, and why
  slurm-tpu reconcile               do it
  slurm-tpu reconcile --watch       a pass every 15 s, as the systemd unit runs it
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from slurm_tpu.cli import output, wiring
from slurm_tpu.cli.arguments import seconds
from slurm_tpu.cli.config_loading import following_edits, load_and_remember, load_or_recall, recall
from slurm_tpu.cli.folders import (
    compress_events,
    follow_privacy,
    guess_folders,
    refuse_ordinary_user,
    shared_folder,
    site_privacy,
)
from slurm_tpu.config.load import find_config
from slurm_tpu.config.model import Config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.driver import metrics
from slurm_tpu.driver.loop import EngineSettings
from slurm_tpu.driver.reconcile import PassResult, Reconciler, dry_run_pass
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.reports import pass_report
from slurm_tpu.reports.partial_snapshot import PartialSnapshot
from slurm_tpu.reports.pass_report import PassReport
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_rendered
from slurm_tpu.state.cache import DryRunCache
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.heartbeat import Heartbeat
from slurm_tpu.state.logs import start_logging

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print each action, and do none")
    add("--watch", action="store_true", help="keep making passes")
    add("--interval", type=seconds, default=15, metavar="SECONDS", help="for --watch (default 15)")
    add(
        "--no-cap",
        action="store_true",
        help="lift the cap on deletions that Slurm has not asked for",
    )
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        refuse_ordinary_user(site_privacy().queue)
    path = find_config(args.config)
    if args.watch:
        return _watch(path, args)
    config, broken = _load(path, args.dry_run)
    why = "the config is broken, so the last valid one is used, for releasing only"
    settings = EngineSettings(config, why if broken else "")
    with output.progress("reconciling"):
        report = _Passes(lambda: settings, args).make_one()
    if args.json:
        output.print_json(report)
    else:
        if not report.actions and not report.errors:
            print("nothing to do")
        _print(report, PassReport())
    for error in report.errors:
        output.warn(error)
    if broken:
        raise broken
    return int(bool(report.errors))


def _load(path: Path, dry_run: bool) -> tuple[Config, ConfigError | None]:
    """The config, or else the last valid one and why: a typo must not keep a TPU billed."""
    try:
        return load_and_remember(path, dry_run), None
    except ConfigError as error:
        if last := recall(path, _guess_state_dir(path)):
            return last, error
        raise


def _guess_state_dir(path: Path) -> str:
    return guess_folders(path, read_rendered(find_slurm_conf())).state_dir


def _watch(path: Path, args: argparse.Namespace) -> int:
    """Makes passes for ever. It outlives any failure, as long as there was once a valid config."""
    loaded = load_or_recall(path, _guess_state_dir(path), args.dry_run)
    if loaded.config is None:
        raise UsageError(loaded.broken)
    settings = following_edits(path, loaded.config, watching=True, dry_run=args.dry_run)
    passes, before = _Passes(settings, args), PassReport()
    while True:
        due = time.monotonic() + args.interval
        if settings().config != passes.config:
            passes.close()
            passes = _Passes(settings, args)
        report = passes.make_one()
        if args.json:
            print(msgspec.json.encode(report).decode(), flush=True)
        else:
            _print(report, before)
        for error in (error for error in report.errors if error not in before.errors):
            log.error("%s", error)
            output.warn(error)
        before = report
        passes.follow_until(due)


class _Passes:
    """Keeps the connection, and any records that could not be saved, from one pass to the next."""

    def __init__(self, settings: Callable[[], EngineSettings], args: argparse.Namespace) -> None:
        self.config = settings().config
        self._settings = settings
        self._args = args
        self._ports = wiring.real_ports(self.config)
        self._reconciler: Reconciler | None = None  # until slurmctld has answered
        if args.dry_run:
            logging.disable()
            cache = DryRunCache(shared_folder(self.config.state_dir))
            self._ports = replace(self._ports, cache=cache)
        else:
            start_logging(shared_folder(self.config.log_dir), "reconcile")

    def make_one(self) -> PassReport:
        exposed = [] if self._args.dry_run else follow_privacy(self.config)
        try:
            result = self._pass()
        except Error as error:
            return PassReport(self._args.dry_run, errors=[str(error), *exposed])
        site, broken = result.last.snapshot.site, self._settings().no_creating
        no_key = site.key_error if site.needs_link(self.config.auth) else ""
        errors = [*result.errors, *exposed, *filter(None, [broken, no_key])]
        if not self._args.dry_run:
            errors += self._beat()
            errors += self._publish(result, len(errors))
            errors += compress_events(self.config)
        notes = pass_report.notes(result.last.snapshot, result.last.plan)
        actions = pass_report.action_rows(result.steps) + pass_report.unused_rows(result.unused)
        return PassReport(self._args.dry_run, actions, notes, errors)

    def follow_until(self, due: float) -> None:
        while True:
            pause = self._reconciler.follow() if self._reconciler else self._args.interval
            time.sleep(max(0, min(pause, due - time.monotonic())))
            if time.monotonic() >= due:
                return

    def close(self) -> None:
        self._ports.claims.close()

    def _pass(self) -> PassResult:
        args = self._args
        if self._reconciler is None:
            self._ports.cache.refuse_newer()  # before Slurm, whose errors would hide it
        if args.dry_run:
            return dry_run_pass(wiring.lasting_engine(self._settings, self._ports), args.no_cap)
        if self._reconciler is None:
            engine = wiring.lasting_engine(self._settings, self._ports)
            self._reconciler = Reconciler(engine, args.no_cap)
        return self._reconciler.make_pass()

    def _beat(self) -> list[str]:
        try:
            Heartbeat(shared_folder(self.config.state_dir)).beat(self._ports.runtime.now())
        except StateError as error:
            return [str(error)]
        return []

    def _publish(self, result: PassResult, errors: int) -> list[str]:
        config, last = self.config, result.last
        path = Path(config.metrics_file or Path(config.log_dir, metrics.DEFAULT_FILE))
        folder, state = shared_folder(str(path.parent)), shared_folder(config.state_dir)
        snapshot = structs.replace(last.snapshot, cache_state=last.plan.cache_state)
        try:
            metrics.Textfile(folder, path.name, state).publish(PartialSnapshot(snapshot), errors)
        except StateError as error:
            return [str(error)]
        return []


def _print(report: PassReport, before: PassReport) -> None:
    """Prints the actions, and those of the notes that are new."""
    if report.actions:
        headers = ["SLICE", "WOULD" if report.dry_run else "ACTION", "ON", "REASON"]
        output.print_table(headers, pass_report.table_rows(report.actions))
    said = set(before.notes)
    for line in pass_report.note_lines([note for note in report.notes if note not in said]):
        print(f"note: {line}")
    sys.stdout.flush()
