"""Passing Google's preemption notice on to the running job.

Every host of a slice gets the notice. The first host also runs inside/notice.sh, which relays the
notice as a file to all hosts of the job, because the job may have other slices.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Callable

from slurm_tpu.worker import containers, metadata, protocol, system
from slurm_tpu.worker.system import BootError, Process, write

log = logging.getLogger(__name__)

WAIT = 5  # seconds for which the metadata server may hold a request
PAUSE = 0.1  # seconds between two requests, and between two checks for a relayed notice
# Seconds to wait for the relay before signalling. A job fails if a task ends before the notice has
# reached the batch script's host.
RELAY_WAIT = 2


def watch(private: Path, signal_name: str) -> None:
    """Waits for this TPU's notice and records it. Signals the jobs if `signal_name` is set."""
    relays = not metadata.worker_number()
    if signal_name:
        Thread(target=signal_on_each_notice, args=(private, signal_name)).start()
    await_notice()
    record_notice(private, relays)


def await_notice() -> None:
    while True:
        try:
            for preempted in metadata.watch("preempted", WAIT):
                if preempted.strip() == "TRUE":
                    return
                time.sleep(PAUSE)
        except BootError as error:
            log.warning("cannot watch for preemption: %s", error)
            time.sleep(WAIT)


def record_notice(private: Path, relays: bool) -> None:
    """Writes this TPU's notice. With `relays`, also makes the container run notice.sh."""
    write(private / containers.NOTICES / protocol.OWN_NOTICE, b"preempted\n", 0o644)
    if relays:
        with suppress(OSError):  # the container is not running
            fifo = os.open(private / protocol.NOTICE_FIFO, os.O_WRONLY | os.O_NONBLOCK)
            os.write(fifo, b"\n")


def signal_on_each_notice(private: Path, name: str) -> None:
    """Signals the jobs at each notice, and never returns.

    A slice that only got a relayed notice stays up, and serves the job's next run.
    """
    while True:
        while not signal_is_due(private):
            time.sleep(PAUSE)
        _signal_jobs(private, name)
        while signal_is_due(private):  # the next job's prolog removes a relayed notice
            time.sleep(PAUSE)


def signal_is_due(private: Path) -> bool:
    """Returns whether a relayed notice has come, or this TPU's own is RELAY_WAIT seconds old."""
    own = private / containers.NOTICES / protocol.OWN_NOTICE
    overdue = own.exists() and own.stat().st_mtime + RELAY_WAIT < time.time()
    return overdue or os.path.lexists(private / containers.NOTICES / protocol.RELAYED_NOTICE)


def listeners(table: dict[int, Process], is_ours: Callable[[int], bool], number: int) -> list[int]:
    """Returns the pids of the jobs' processes that have a handler for the signal.

    The signal would kill any other process, and the job would fail instead of being requeued. srun
    is left out too: each host signals its own tasks, and srun answers TERM by killing them all.
    """

    def in_job(pid: int) -> bool:
        return any(table[up].is_slurmstepd and is_ours(up) for up in system.ancestors(table, pid))

    return [
        pid
        for pid, process in table.items()
        if process.caught >> (number - 1) & 1
        and not process.name.startswith(("srun", "slurmstepd"))
        and in_job(pid)
    ]


def _signal_jobs(private: Path, name: str) -> None:
    """Signals the jobs directly, because Docker may not answer while the VM shuts down."""
    number = signal.Signals[f"SIG{name}"]
    pids = listeners(system.read_processes(), partial(system.is_in_container, private), number)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    log.info("preempted: sent SIG%s to %d processes", name, len(pids))
