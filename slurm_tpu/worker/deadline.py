"""Finding the TPU's deadline: its next maintenance, or the end of its flex-start or reservation.

The slice's first host writes that time to a file, and inside/deadline.sh gives the job notice.
"""

from __future__ import annotations

import logging
import re
import time
from datetime import datetime
from pathlib import Path

from slurm_tpu.worker import metadata, protocol
from slurm_tpu.worker.settings import Tpu
from slurm_tpu.worker.system import LIB_DIR, BootError, write

log = logging.getLogger(__name__)

FIRST_BOOT = LIB_DIR / "first-boot"  # on the boot disk, so that it survives a reboot
_ROUND = 10  # seconds between two reads of the metadata server
_BOOT_SECONDS = 60  # allowed for the time from the start of a flex-start run until the agent's
# Google's pages show this field in both spellings, and both forms of the zone.
_WINDOW_START = re.compile(
    r'"(?:window_start_time|windowStartTime)"\s*:\s*"([-\d]+T[:\d]+)(?:\.\d+)?(Z|[-+]\d\d:\d\d)"'
)


def watch(private: Path, tpu: Tpu) -> None:
    """Keeps the deadline's file up to date, and never returns."""
    ends, maintenance, written = end_of_term(tpu), 0, 0
    while True:
        try:
            maintenance = next_maintenance()
        except BootError as error:
            log.debug("cannot read the next maintenance: %s", error)
        deadline = min((each for each in (ends, maintenance) if each > time.time()), default=0)
        if deadline != written:
            write(private / protocol.DEADLINE, b"%d\n" % deadline if deadline else b"", 0o600)
            written = deadline
        time.sleep(_ROUND)


def end_of_term(tpu: Tpu) -> int:
    """Returns when Google takes the TPU back, or 0 if it has no fixed term."""
    if not tpu.max_run_duration:
        return tpu.ends_at
    if not FIRST_BOOT.exists():
        write(FIRST_BOOT, b"", 0o644)
    return int(FIRST_BOOT.stat().st_mtime) + tpu.max_run_duration - _BOOT_SECONDS


def next_maintenance() -> int:
    """Returns the start of the window that Google has announced, or 0 if there is none."""
    found = _WINDOW_START.search(metadata.get("upcoming-maintenance?alt=json"))
    if found is None:
        return 0
    return int(datetime.fromisoformat(found[1] + found[2].replace("Z", "+00:00")).timestamp())
