"""Passing Google's preemption notice on to the running job.

Every host of a slice gets the notice. The first host also runs inside/notice.sh, which relays the
notice as a file to all hosts of the job, because the job may have other slices. A relayed notice
also carries the job's own --signal. Each host then signals its own processes.
"""

from __future__ import annotations

import logging
import math
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Callable

from slurm_tpu.worker import containers, deadline, metadata, protocol, sharing, system
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.system import BootError, Process, write

log = logging.getLogger(__name__)

WAIT = 5  # seconds for which the metadata server may hold a request
PAUSE = 0.1  # seconds between two requests, and between two checks for a relayed notice
# Seconds to wait for the relay before signalling. A job fails if a task ends before the notice has
# reached the batch script's host.
RELAY_WAIT = 2

_LONGEST_NOTICE = 500  # bytes
_RELAYED = re.compile(
    r"\w+\n\S+ (?P<expiry>[0-9]+) (?P<job>[0-9]+) "
    r"(?:(?:(?P<flags>[BR]*):)?(?P<signal>[A-Z0-9]+)(?:@[0-9]*)?)?\n",
    re.IGNORECASE | re.ASCII,
)
_TITLE = re.compile(rb"slurmstepd: \[([0-9]+\.\w+)")


@dataclass(frozen=True)
class OwnSignal:
    """Describes the signal that a job has asked for with --signal."""

    job: int
    uid: int
    number: int
    to_script: bool  # "B:", which means the batch script's shell alone


@dataclass(frozen=True)
class Relayed:
    """Holds what a relayed notice says. One from a host of an earlier release says neither."""

    expiry: float = math.inf
    own_signal: OwnSignal | None = None


def watch(private: Path, settings: Settings) -> None:
    """Waits for this TPU's notice and records it, and signals the jobs at any slice's notice."""
    is_first = not metadata.worker_number()
    Thread(target=signal_on_each_notice, args=(private, settings.preemption_signal)).start()
    if is_first:
        Thread(target=deadline.watch, args=(private, settings.tpu)).start()
    await_notice()
    record_notice(private, relays=is_first)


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


def signal_on_each_notice(private: Path, nodesets_signal: str) -> None:
    """Signals the jobs at each notice, and never returns.

    A slice that only got a relayed notice stays up, and serves the job's next run. Jobs that share
    the host each have a notice of their own. The job 0 stands for the whole host.
    """
    followers: dict[int, Thread] = {}
    while True:
        followers = {job: thread for job, thread in followers.items() if thread.is_alive()}
        for job in (sharing.claims(private) or [0]) if _has_any_notice(private) else ():
            if not followers.keys() & {job, 0} and signal_is_due(private, job):
                followers[job] = Thread(target=_follow_notice, args=(private, nodesets_signal, job))
                followers[job].start()
        time.sleep(PAUSE)


def signal_is_due(private: Path, job: int = 0) -> bool:
    """Returns whether a relayed notice holds, or this TPU's own is RELAY_WAIT seconds old."""
    own = private / containers.NOTICES / protocol.OWN_NOTICE
    if own.exists() and own.stat().st_mtime + RELAY_WAIT < time.time():
        return True
    relayed = read_relayed(private, job)
    return relayed is not None and time.time() < relayed.expiry


def read_relayed(private: Path, job: int = 0) -> Relayed | None:
    """Returns the relayed notice, if there is one. Any job can put anything at its path."""
    name = f"{protocol.RELAYED_NOTICE}.{job}" if job else protocol.RELAYED_NOTICE
    path = private / containers.NOTICES / name
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            uid, text = os.fstat(file.fileno()).st_uid, file.read(_LONGEST_NOTICE) or b""
    except OSError:
        return None
    if not (found := _RELAYED.fullmatch(text.decode(errors="replace"))):
        return Relayed()
    number = _signal_number(found["signal"] or "")
    to_script = "B" in (found["flags"] or "").upper()
    own_signal = OwnSignal(int(found["job"]), uid, number, to_script) if number else None
    return Relayed(int(found["expiry"]), own_signal)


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


def recipients(table: dict[int, Process], steps: dict[int, str], own: OwnSignal) -> list[int]:
    """Returns the pids that Slurm would send a job's --signal to, whether they handle it or not.

    `steps` has the step of each slurmstepd by its pid, as "17.batch" or "17.0".
    """
    script, extern = f"{own.job}.batch", f"{own.job}.extern"

    def is_recipient(pid: int) -> bool:
        if own.to_script:
            return steps.get(table[pid].parent) == script
        step = next((steps[up] for up in system.ancestors(table, pid) if up in steps), "")
        return step.startswith(f"{own.job}.") and step not in (script, extern)

    return [pid for pid, process in table.items() if process.uid == own.uid and is_recipient(pid)]


def _has_any_notice(private: Path) -> bool:
    notices = private / containers.NOTICES
    relayed = notices.glob(f"{protocol.RELAYED_NOTICE}*")
    return any(relayed) or (notices / protocol.OWN_NOTICE).exists()


def _follow_notice(private: Path, nodesets_signal: str, job: int) -> None:
    """Sends the nodeset's signal and the job's own, once each, and returns when the notice ends.

    It signals directly, because Docker may not answer while the VM shuts down.
    """
    is_ours = partial(system.is_in_container, private)
    number, own = _signal_number(nodesets_signal), None
    table = system.read_processes()
    steps = {pid for pid, step in _steps(table, is_ours).items() if step.startswith(f"{job}.")}
    told = listeners(table, steps.__contains__ if job else is_ours, number) if number else []
    _send(number, told)
    while signal_is_due(private, job):  # the next job's prolog removes a relayed notice
        if own is None and (own := (read_relayed(private, job) or Relayed()).own_signal):
            table = system.read_processes()
            pids = recipients(table, _steps(table, is_ours), own)
            _send(own.number, [pid for pid in pids if own.number != number or pid not in told])
        time.sleep(PAUSE)


def _steps(table: dict[int, Process], is_ours: Callable[[int], bool]) -> dict[int, str]:
    steps = {}
    for pid in (pid for pid, process in table.items() if process.is_slurmstepd and is_ours(pid)):
        with suppress(OSError):  # it has just exited
            if found := _TITLE.match(Path(f"/proc/{pid}/cmdline").read_bytes()):
                steps[pid] = found[1].decode()
    return steps


def _signal_number(text: str) -> int:
    """Returns the number of a signal in any of Slurm's forms, such as 10, usr1 or SIGUSR1, or 0."""
    if text.isdecimal():
        return int(text) if int(text) < signal.NSIG else 0
    name = text.upper()
    return signal.Signals.__members__.get(name if name.startswith("SIG") else f"SIG{name}", 0)


def _send(number: int, pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    if pids:
        log.info("notice: sent signal %d to %d processes", number, len(pids))
