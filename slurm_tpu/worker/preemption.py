"""Passing Google's preemption notice on to the running job.

Each host of a slice hears of it. The first also relays it, in inside/notice.sh, as a file to all
hosts of the job, which may have other slices.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable

from slurm_tpu.worker import containers, metadata, processes
from slurm_tpu.worker.processes import Process
from slurm_tpu.worker.system import BootError, write

log = logging.getLogger(__name__)

WAIT = 5  # seconds for which the metadata server may hold a request
PAUSE = 0.1  # for a server that does not wait, and between looks for a relayed notice
# Were a task to end before the notice had reached the batch script's host, its job would fail.
RELAY_WAIT = 2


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
    """Write this TPU's notice. `relays`: also have the container send it to the job's hosts."""
    write(private / containers.OWN_NOTICE, b"preempted\n", 0o644)
    if relays:
        with suppress(OSError):  # the container is not running
            fifo = os.open(private / containers.NOTICE_FIFO, os.O_WRONLY | os.O_NONBLOCK)
            os.write(fifo, b"\n")


def signal_on_each_notice(private: Path, name: str) -> None:
    """For ever, as a slice that is not preempted itself goes on to serve the job's next run."""
    while True:
        while not signal_is_due(private):
            time.sleep(PAUSE)
        signal_jobs(private, name)
        while signal_is_due(private):  # the next job's prolog removes a relayed notice
            time.sleep(PAUSE)


def signal_is_due(private: Path) -> bool:
    """Whether a notice has been relayed here, or this TPU's own has waited long enough for that."""
    own = private / containers.OWN_NOTICE
    overdue = own.exists() and own.stat().st_mtime + RELAY_WAIT < time.time()
    return overdue or os.path.lexists(private / containers.RELAYED_NOTICE)


def signal_jobs(private: Path, name: str) -> None:
    """Signal the jobs, without Docker: the VM is shutting down, and dockerd may not answer."""
    number = signal.Signals[f"SIG{name}"]
    pids = listeners(processes.read_table(), partial(processes.is_in_container, private), number)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    log.info("preempted: sent SIG%s to %d processes", name, len(pids))


def listeners(table: dict[int, Process], is_ours: Callable[[int], bool], number: int) -> list[int]:
    """The job's processes that handle the signal.

    Any other would die of it, and the job would end as failed instead of being requeued. srun is
    left out too: each host signals its own tasks, and srun answers TERM by killing them all.
    """

    def in_job(pid: int) -> bool:
        return any(
            table[up].is_slurmstepd and is_ours(up) for up in processes.ancestors(table, pid)
        )

    return [
        pid
        for pid, process in table.items()
        if process.caught >> (number - 1) & 1
        and not process.name.startswith(("srun", "slurmstepd"))
        and in_job(pid)
    ]
