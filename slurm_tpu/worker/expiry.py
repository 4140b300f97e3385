"""Powering off a host that never joins the cluster.

An instance group waits for capacity for ever. Granted while the controller is dead, it would run,
and be billed, unseen. Powering one VM off fails the whole slice, so any sign of use forbids it.
"""

import logging
import time
from pathlib import Path

from slurm_tpu.worker import containers, registration
from slurm_tpu.worker.system import LIB_DIR, run, write

log = logging.getLogger(__name__)

# On the disk, so that it outlasts a repair. An admin who wants the host left up may create it.
JOINED = LIB_DIR / "joined"


def mark_joined() -> None:
    write(JOINED, b"", 0o644)


def power_off_unless_joined(seconds: int, started: Path) -> None:
    """`started` exists once a job has run here, as one may on a slurmd that registered late."""
    time.sleep(seconds)
    if JOINED.exists() or started.exists() or registration.is_registered(containers.SLURMD):
        mark_joined()
        return
    log.warning("slurmd has not registered in %d s: powering off", seconds)
    run("poweroff")
