"""Compare Slurm, the cloud and the cache, and repair whatever has drifted.

It makes one pass and never waits for a slice to boot. With --watch it is the cluster's keeper.

examples:
  slurm-tpu reconcile --dry-run     what would be done, and why
  slurm-tpu reconcile               do it
  slurm-tpu reconcile --watch       a pass every 15 s, as the systemd unit runs it
"""

import argparse
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from slurm_tpu.cli import output
from slurm_tpu.cli.fallback import load_and_remember, load_or_recall
from slurm_tpu.cli.folders import guess_folders, shared_folder
from slurm_tpu.cli.wiring import real_engine, real_ports
from slurm_tpu.config.load import load_config
from slurm_tpu.config.locate import find_config
from slurm_tpu.config.model import Config
from slurm_tpu.core import labels
from slurm_tpu.core.actions import describe
from slurm_tpu.core.view import Holding
from slurm_tpu.engine import sweep
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.loop import Engine
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm.rendered import read_rendered
from slurm_tpu.slurm.siteconf import find_slurm_conf
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.heartbeat import Heartbeat
from slurm_tpu.state.logs import start_logging

log = logging.getLogger(__name__)

_WAIT_FOR_TURN = 60


@dataclass(frozen=True)
class Report:
    dry_run: bool = False
    actions: list[dict[str, str]] = field(default_factory=list)  # slice, action, target, reason
    notes: list[dict[str, str]] = field(default_factory=list)  # slice, note
    errors: list[str] = field(default_factory=list)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print each action, and do none")
    parser.add_argument("--watch", action="store_true", help="keep making passes")
    parser.add_argument(
        "--interval", type=_seconds, default=15, metavar="SECONDS", help="for --watch (default 15)"
    )
    parser.add_argument(
        "--no-cap", action="store_true", help="lift the cap on inferred deletions in a pass"
    )
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    if args.watch:
        return _watch(path, args)
    config = load_config(path) if args.dry_run else load_and_remember(path)
    with output.progress("reconciling"):
        report = Keeper(config, args).one_pass()
    if args.json:
        output.print_json(report)
    else:
        _print(report, Report(), quiet=False)
    for error in report.errors if args.json else ():
        output.warn(error)
    return int(bool(report.errors))


class Keeper:
    """Holds what outlasts a pass: the connection, and records that could not be saved."""

    def __init__(self, config: Config, args: argparse.Namespace) -> None:
        self.config = config
        self._args = args
        self._ports = real_ports(config)
        self._journal = Journal(self._ports.cache, self._ports.runtime)
        if args.dry_run:
            logging.disable()
        else:
            start_logging(shared_folder(config.log_dir), "reconcile")

    def one_pass(self, broken: str = "") -> Report:
        try:
            self._ports.cache.refuse_newer()
            engine = real_engine(self.config, self._ports, self._journal, broken)
            if self._args.dry_run:
                return _report(sweep.rehearse(engine, self._args.no_cap), True, [broken])
            result = self._in_turn(engine)
            return _report(result, False, [broken, self._publish(result)])
        except Error as error:
            return Report(self._args.dry_run, errors=[str(error)])

    def _in_turn(self, engine: Engine) -> sweep.Sweep:
        deadline = time.monotonic() + _WAIT_FOR_TURN
        while (result := sweep.sweep_alone(engine, self._args.no_cap)) is None:
            if time.monotonic() > deadline:
                raise Error(f"another process has been making a pass for {_WAIT_FOR_TURN} s")
            time.sleep(0.2)
        return result

    def _publish(self, result: sweep.Sweep) -> str:
        try:
            Heartbeat(shared_folder(self.config.state_dir)).beat(time.time())
        except StateError as error:
            return str(error)
        return ""


def _watch(path: Path, args: argparse.Namespace) -> int:
    """Outlives any failure, a broken config included, as long as there was once a valid one."""
    keeper, before = None, Report()
    state_dir = guess_folders(path, read_rendered(find_slurm_conf())).state_dir
    while True:
        due = time.monotonic() + args.interval
        loaded = load_or_recall(path, keeper.config.state_dir if keeper else state_dir)
        if loaded.config and (keeper is None or loaded.config != keeper.config):
            keeper = Keeper(loaded.config, args)
        if keeper is None:
            raise UsageError(loaded.broken)
        report = keeper.one_pass(loaded.broken)
        if args.json:
            print(msgspec.json.encode(report).decode(), flush=True)
        else:
            _print(report, before, quiet=True)
        for error in set(report.errors) - set(before.errors):
            log.error("%s", error)
        before = report
        time.sleep(max(0, due - time.monotonic()))


def _report(result: sweep.Sweep, dry_run: bool, more_errors: list[str]) -> Report:
    actions = [
        dict(zip(("slice", "action", "target", "reason"), row, strict=True))
        for name, step in result.steps
        for row in ((name, *describe(action), step.why) for action in step.actions)
    ]
    plan, cluster = result.last.plan, result.last.snapshot.config.cluster_name
    notes = [{"slice": name, "note": note} for name, note in plan.notes.items()]
    notes += [{"slice": s.ref.name, "note": _stranger(s, cluster)} for s in plan.strangers]
    return Report(dry_run, actions, notes, [*result.errors, *filter(None, more_errors)])


def _stranger(found: Holding, cluster_name: str) -> str:
    where = f"{found.ref.project}, {found.ref.zone}"
    if found.labels.get(labels.CLUSTER) == cluster_name and labels.OWNER in found.labels:
        return f"another controller's TPU in {where}, left alone; see `slurm-tpu adopt`"
    return f"a TPU in {where} that is not ours, left alone"


def _print(report: Report, before: Report, quiet: bool) -> None:
    """Of notes and errors, only those that are new."""
    if report.actions:
        rows = [list(action.values()) for action in report.actions]
        output.print_table(["SLICE", "WOULD" if report.dry_run else "ACTION", "ON", "REASON"], rows)
    elif not quiet and not report.errors:
        print("nothing to do")
    for note in report.notes:
        if note not in before.notes:
            print(f"note: {note['slice']}: {note['note']}")
    print(end="", flush=True)
    for error in report.errors:
        if error not in before.errors:
            output.warn(error)


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 86400:
        raise argparse.ArgumentTypeError("must be more than 0 and less than a day")
    return seconds
