"""What resume and suspend do for a cluster that has no reconciler running."""

import logging

from slurm_tpu.engine.loop import Engine
from slurm_tpu.engine.sweep import sweep_alone
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.claims import WATCH
from slurm_tpu.state.heartbeat import Heartbeat

log = logging.getLogger(__name__)

_LOOK_EVERY = 5


def stand_in(engine: Engine, heartbeat: Heartbeat, patient: bool) -> None:
    runtime = engine.ports.runtime
    if not heartbeat.lately(runtime.now()):
        _one_pass(engine)
    # Benched nodes get no jobs, so Slurm would never call us again: one process stays for them.
    while patient and _cooling(engine) and engine.hold([WATCH]):
        runtime.sleep(_LOOK_EVERY)
        if _cooling(engine) <= runtime.now():
            _one_pass(engine)


def _cooling(engine: Engine) -> float:
    """When the first cool-down ends, if any nodeset is benched."""
    memory = engine.journal.read()
    ends = (cooldown.until for cooldown in memory.cooldowns.values())
    return min(ends, default=0) if memory.benches else 0


def _one_pass(engine: Engine) -> None:
    log.info("no reconciler is running, so this process makes a pass")
    try:
        result = sweep_alone(engine)
        errors = result.errors if result else ()
    except SlurmError as error:
        errors = (str(error),)
    for text in errors:
        log.warning("%s", text)
