"""Making reconcile passes, and leaving the heartbeat and the metrics after each."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cli.wiring import real_engine, real_ports
from slurm_tpu.config.model import Config
from slurm_tpu.core import labels
from slurm_tpu.core.actions import describe
from slurm_tpu.core.view import Holding
from slurm_tpu.engine import metrics, sweep
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.loop import Engine
from slurm_tpu.errors import Error
from slurm_tpu.reports.sight import Sight
from slurm_tpu.state.claims import WATCH
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.heartbeat import Heartbeat
from slurm_tpu.state.logs import start_logging

_WAIT_FOR_TURN = 60


@dataclass(frozen=True)
class Deed:
    slice: str
    action: str
    target: str
    reason: str


@dataclass(frozen=True)
class Note:
    slice: str
    note: str


@dataclass(frozen=True)
class Report:
    dry_run: bool = False
    actions: list[Deed] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Keeper:
    """Holds what outlasts a pass: the connection, and records that could not be saved."""

    def __init__(self, config: Config, dry_run: bool, uncapped: bool) -> None:
        self.config = config
        self._dry_run = dry_run
        self._uncapped = uncapped
        self._watching = False
        self._ports = real_ports(config)
        self._journal = Journal(self._ports.cache, self._ports.runtime)
        if dry_run:
            logging.disable()
        else:
            start_logging(shared_folder(config.log_dir), "reconcile")

    def stand_watch(self) -> None:
        """Tells resume and suspend that they need not stay behind for a benched nodeset."""
        self._watching = True
        if not self._dry_run:
            with suppress(StateError):  # the pass reports the folder
                self._ports.claims.take([WATCH])

    def close(self) -> None:
        self._ports.claims.close()

    def one_pass(self, broken: str = "") -> Report:
        """`broken`: why the config is an earlier one, which creates nothing."""
        try:
            self._ports.cache.refuse_newer()
            engine = real_engine(self.config, self._ports, self._journal, broken, self._watching)
            result = (
                sweep.rehearse(engine, self._uncapped) if self._dry_run else self._sweep(engine)
            )
        except Error as error:
            return Report(self._dry_run, errors=[str(error)])
        errors = [*result.errors, *filter(None, [broken])]
        if not self._dry_run:
            errors += self._beat()
            errors += self._publish(result, len(errors))
        return Report(self._dry_run, _deeds(result), _notes(result), errors)

    def _sweep(self, engine: Engine) -> sweep.Sweep:
        deadline = time.monotonic() + _WAIT_FOR_TURN
        while (result := sweep.sweep_alone(engine, self._uncapped)) is None:
            if time.monotonic() > deadline:
                raise Error(f"another process has been making a pass for {_WAIT_FOR_TURN} s")
            time.sleep(0.2)
        return result

    def _beat(self) -> list[str]:
        try:
            Heartbeat(shared_folder(self.config.state_dir)).beat(self._ports.runtime.now())
        except StateError as error:
            return [str(error)]
        return []

    def _publish(self, result: sweep.Sweep, errors: int) -> list[str]:
        config, last = self.config, result.last
        path = Path(config.metrics_file or Path(config.log_dir, metrics.DEFAULT_FILE))
        folder, state = shared_folder(str(path.parent)), shared_folder(config.state_dir)
        sight = Sight(structs.replace(last.snapshot, memory=last.plan.memory))
        try:
            metrics.Textfile(folder, path.name, state).publish(sight, errors)
        except StateError as error:
            return [str(error)]
        return []


def _deeds(result: sweep.Sweep) -> list[Deed]:
    return [
        Deed(name, *describe(action), step.why)
        for name, step in result.steps
        for action in step.actions
    ]


def _notes(result: sweep.Sweep) -> list[Note]:
    plan, cluster_name = result.last.plan, result.last.snapshot.config.cluster_name
    owner = result.last.snapshot.site.owner
    strangers = (
        Note(each.ref.name, _stranger(each, cluster_name))
        for each in plan.strangers
        if each.labels.get(labels.OWNER) != owner  # which is an error
    )
    return [*(Note(name, note) for name, note in plan.notes.items()), *strangers]


def _stranger(found: Holding, cluster_name: str) -> str:
    where = f"{found.ref.project}, {found.ref.zone}"
    if found.labels.get(labels.CLUSTER) == cluster_name and labels.OWNER in found.labels:
        return f"another controller's TPU in {where}, left alone; see `slurm-tpu adopt`"
    return f"a TPU in {where} that is not ours, left alone"
