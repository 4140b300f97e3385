"""The ends of this host's logs for one period, which the controller fetches after a failure.

The job's owner may read them. So they hold only that period, and only that user's libtpu files.
"""

from __future__ import annotations

import os
import stat
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from heapq import nlargest, nsmallest
from pathlib import Path
from typing import Callable, Iterator

from slurm_tpu.worker import docker
from slurm_tpu.worker.containers import SLURMD
from slurm_tpu.worker.questions import LOG_BYTES, LOG_NAMES, Period
from slurm_tpu.worker.system import RUN_DIR, BootError, open_folder, run, write

KERNEL_LOG, PROC = Path("/dev/kmsg"), Path("/proc")

_SET_ASIDE = RUN_DIR / "libtpu-logs"  # a folder for each uid whose files have left the container
_FILES = 4  # libtpu writes one for each process and severity
_JOBS = 16  # of a shared host, whose logs are set aside
_MARGIN = 2  # seconds, as Slurm gives a job's times in whole ones


def ends(period: Period) -> dict[str, str]:
    """Returns the end of each log for a period whose times are by the host's clock."""
    start, end = period.start - _MARGIN, period.end + _MARGIN
    uid, size = period.uid, period.log_bytes
    readers: list[Callable[[], bytes]] = [
        lambda: b"" if uid is None else _libtpu(uid, _folder_of(period.job), start, end, size),
        lambda: _slurmd(start, end),
        lambda: _kernel(start, end),
        lambda: _agent(start, end),
    ]
    found = {}
    for name, read in zip(LOG_NAMES, readers):
        try:
            found[name] = read()[-size:].decode(errors="replace")
        except (BootError, OSError) as error:
            found[name] = f"cannot be read: {error}"[:size]
    return found


def set_aside(uid: int, container: int) -> None:
    """Keeps the ends of a user's libtpu logs, which the next user's job is about to remove."""
    with suppress(OSError):
        for job in ("", *_last_jobs(container, uid)):
            files = _files_in(container, uid, job, time.time())
            for number, (name, written, content) in enumerate(files):
                copy = _SET_ASIDE / str(uid) / f"{job}.{number}"
                write(copy, _titled(name, content, LOG_BYTES // _FILES), 0o600)
                os.utime(copy, (written, written))


def _folder_of(job: int) -> str:
    """Returns a job's own folder among libtpu's logs, or "" if it has the whole host."""
    return str(job or "")


def _last_jobs(container: int, uid: int) -> list[str]:
    """Returns the newest of the folders that the user's jobs had on a shared host."""
    with _log_folder(container, "") as folder:
        found = [(each.stat(follow_symlinks=False), each.name) for each in os.scandir(folder)]
    own = ((s.st_mtime, name) for s, name in found if stat.S_ISDIR(s.st_mode) and s.st_uid == uid)
    return [name for _, name in nlargest(_JOBS, own) if name.isdecimal()]


@contextmanager
def _log_folder(container: int, job: str) -> Iterator[Path]:
    """Opens a folder of libtpu's logs. It follows no link, as the user chooses the names."""
    with ExitStack() as stack:
        folder = PROC / str(container) / "root"
        for name in filter(None, ("tmp", "tpu_logs", job)):
            folder = stack.enter_context(open_folder(folder / name))
        yield folder


def _libtpu(uid: int, job: str, start: float, end: float, size: int) -> bytes:
    files: list[tuple[str, float, bytes]] = []
    with suppress(BootError, FileNotFoundError):  # the container, or its folder, is not there
        files = _files_in(docker.state(SLURMD).pid, uid, job, end)
    if recent := [(name, content) for name, written, content in files if written >= start]:
        return b"".join(_titled(*each, size // len(recent)) for each in recent)
    copies = sorted((_SET_ASIDE / str(uid)).glob(f"{job}.*"))
    return b"".join(path.read_bytes() for path in copies if path.stat().st_mtime >= start)


def _files_in(container: int, uid: int, job: str, near: float) -> list[tuple[str, float, bytes]]:
    """Returns the name, time and end of the user's libtpu logs last written near a time."""
    with _log_folder(container, job) as folder:
        entries = [(each.stat(follow_symlinks=False), each.name) for each in os.scandir(folder)]
        own = [(s.st_mtime, name) for s, name in entries if _is_users_file(s, uid)]
        nearest = sorted(nsmallest(_FILES, own, key=lambda each: abs(each[0] - near)))
        return [(name, written, _end_of(folder / name, uid)) for written, name in nearest]


def _end_of(path: Path, uid: int) -> bytes:
    """Returns the end of a file, unless the user has just put something else in its place."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not _is_users_file(status, uid):
            return b""
        return os.pread(file.fileno(), LOG_BYTES, max(0, status.st_size - LOG_BYTES))


def _is_users_file(status: os.stat_result, uid: int) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == uid


def _titled(name: str, content: bytes, size: int) -> bytes:
    title = b"==> %s <==\n" % os.fsencode(name)
    return title + content[-max(size - len(title), 1) :]


def _slurmd(start: float, end: float) -> bytes:
    period = (f"--since={max(start, 0):.3f}", f"--until={end:.3f}")
    return run(
        "docker", "logs", *period, "--tail=2000", SLURMD, timeout=2, with_stderr=True
    ).encode()


def _kernel(start: float, end: float) -> bytes:
    booted_at, lines = time.time() - time.monotonic(), []
    for record in b"".join(_kernel_records()).splitlines():
        fields, _, text = record.partition(b";")
        if not record.startswith(b" "):  # such a line only names the last one's device
            seconds = int(fields.split(b",")[2]) / 1e6
            lines += (
                [b"[%.3f] %s\n" % (seconds, text)] if start <= booted_at + seconds <= end else []
            )
    return b"".join(lines)


def _kernel_records() -> Iterator[bytes]:
    descriptor = os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with suppress(BlockingIOError):
            while record := os.read(descriptor, 8192):
                yield record
    finally:
        os.close(descriptor)


def _agent(start: float, end: float) -> bytes:
    """Returns the lines of all of the agent's tasks. Each line begins with its time."""
    first, last = (f"{datetime.fromtimestamp(max(at, 0))}".encode() for at in (start, end))
    lines = (line for path in RUN_DIR.glob("*.log") for line in _dated_lines(path))
    return b"".join(line for at, line in sorted(lines, key=lambda x: x[0]) if first <= at <= last)


def _dated_lines(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yields each of a log's last lines with its time, or with that of the line before."""
    at = b""
    for line in _end_of(path, os.getuid()).splitlines(keepends=True):
        at = line[:19] if line[:4].isdigit() and line[4:5] == b"-" else at
        yield at, line
