"""Boot reports, written to one guest attribute.

Google allows a VM 10 writes a minute and 3 a second. A boot has seven stages, and each is sent at
most once, so an error always has room. An error that is refused all the same is sent again.
"""

from __future__ import annotations

import json
import logging
import threading
import time

from slurm_tpu.worker import metadata
from slurm_tpu.worker.system import BootError, retry

log = logging.getLogger(__name__)

ATTRIBUTE = "slurm-tpu/boot"
GAP = 0.5  # seconds between writes
ERROR_PAUSES = (1, 2, 5, 10, 20, 30)  # long enough to outlast a minute's limit
ERROR_LIMIT = 2000


class Reporter:
    """Writes from its own thread, so that a slow metadata server never slows the boot."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._latest = ("", "")
        self._finished = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def progress(self, stage: str) -> None:
        log.info("stage: %s", stage)
        with self._changed:
            self._latest = (stage, "")
            self._changed.notify()

    def finish(self, stage: str, error: str = "") -> None:
        """Writes the last report, and waits for it."""
        if len(error) > ERROR_LIMIT:
            part = (ERROR_LIMIT - len(" ... ")) // 2
            error = f"{error[:part]} ... {error[-part:]}"
        with self._changed:
            self._latest, self._finished = (stage, error), True
            self._changed.notify()
        self._thread.join()

    def _keep_writing(self) -> None:
        written = ("", "")
        while True:
            with self._changed:
                while self._latest == written and not self._finished:
                    self._changed.wait()
                written, finished = self._latest, self._finished
            self._write(*written)
            if finished:
                return
            time.sleep(GAP)

    def _write(self, stage: str, error: str) -> None:
        report = {"worker": self._worker, "at": time.time(), "stage": stage, "error": error}
        try:
            retry(
                lambda: metadata.put_guest_attribute(ATTRIBUTE, json.dumps(report)),
                ERROR_PAUSES if error else (),
            )
        except BootError as refusal:
            log.warning("could not report stage %s: %s", stage, refusal)
