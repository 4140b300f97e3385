"""What resume and suspend do for a cluster that has no reconciler running."""

import logging

from slurm_tpu.engine.loop import Engine
from slurm_tpu.engine.sweep import sweep_alone
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.heartbeat import Heartbeat

log = logging.getLogger(__name__)

_BENCH_KEEPER = "the keeper of benches"  # a claim; no slice has this name
_LOOK_EVERY = 15


def stand_in(engine: Engine, heartbeat: Heartbeat, patient: bool) -> None:
    """Benched nodes get no jobs, so Slurm would never call us again: one process stays for them."""
    runtime = engine.ports.runtime
    while not heartbeat.lately(runtime.now()):
        _one_pass(engine)
        if not patient or not _cooling(engine) or not engine.hold([_BENCH_KEEPER]):
            return
        runtime.sleep(1)
        while (left := _cooling(engine) - runtime.now()) > 0:
            runtime.sleep(min(left, _LOOK_EVERY))


def _cooling(engine: Engine) -> float:
    """When the first cool-down ends, if any nodeset is benched."""
    memory = engine.journal.read()
    ends = (cooldown.until for cooldown in memory.cooldowns.values())
    return min(ends, default=0) if memory.benches else 0


def _one_pass(engine: Engine) -> None:
    log.info("no reconciler has run lately, so this process makes a pass")
    try:
        result = sweep_alone(engine)
        errors = result.errors if result else ()
    except SlurmError as error:
        errors = (str(error),)
    for text in errors:
        log.warning("%s", text)
