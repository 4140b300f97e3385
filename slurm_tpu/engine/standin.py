"""What resume and suspend do for a cluster that has no reconciler running."""

import logging

from slurm_tpu.core.memory import Memory, Phase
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
    # Slurm never calls us again for benched or kept nodes, so one process stays for them.
    kept: set[str] = set()
    while patient:
        memory = engine.journal.read()
        kept |= {name for name, record in memory.records.items() if record.kept_until}
        due = _next_due(memory, kept)
        if not due or not engine.hold([WATCH]):
            return
        runtime.sleep(_LOOK_EVERY)
        if due <= runtime.now():
            _one_pass(engine)


def _next_due(memory: Memory, kept: set[str]) -> float:
    """When a pass is next needed, or 0: for a benched nodeset, or a slice that is or was kept."""
    times = [cooldown.until for cooldown in memory.cooldowns.values()] if memory.benches else []
    for record in (memory.records[name] for name in kept & memory.records.keys()):
        releasing = record.phase is Phase.RELEASING and not record.parked
        times += filter(None, [record.since if releasing else record.kept_until])
    return min(times, default=0)


def _one_pass(engine: Engine) -> None:
    log.info("no reconciler is running, so this process makes a pass")
    try:
        result = sweep_alone(engine)
        errors = result.errors if result else ()
    except SlurmError as error:
        errors = (str(error),)
    for text in errors:
        log.warning("%s", text)
