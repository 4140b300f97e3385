"""Transparent huge pages, without which the TPU runtime starts and stops slowly on newer chips."""

import logging
from pathlib import Path

from slurm_tpu.worker.settings import Tpu

log = logging.getLogger(__name__)

SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
BEFORE_V5E = ("v2", "v3", "v4")


def turn_on(tpu: Tpu) -> None:
    """Enable them on v5e and later, as JAX asks. They are optional, so a failure is only logged."""
    if tpu.accelerator_type.partition("-")[0] in BEFORE_V5E:
        return
    try:
        SWITCH.write_text("always\n")
    except OSError as error:
        log.warning("cannot turn transparent huge pages on: %s", error)
