"""The log that all our processes append to, and that any of them may rotate."""

import logging
import os
import syslog
from contextlib import suppress

from filelock import Timeout

from slurm_tpu.state.folder import Folder
from slurm_tpu.words import printable

FILE = "slurm-tpu.log"
_MAX_BYTES = 10 << 20
_KEEP = 5  # older files, of which FILE.1 is the newest


def append_lines(folder: Folder, name: str, lines: bytes) -> int:
    """Appends the lines and returns the file's size. Raises OSError.

    It takes one write, so that processes need no lock.
    """
    descriptor = folder.open(name, os.O_RDWR | os.O_APPEND)
    with open(descriptor, "ab") as file:
        size = os.fstat(descriptor).st_size
        # A full disk may have cut the last line short. It must not spoil the next one.
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        file.write(b"\n" + lines if torn else lines)
    return size + len(lines)


class SharedLog(logging.Handler):
    """Writes each message as one line, to syslog if the log cannot be written."""

    def __init__(self, folder: Folder, program: str) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(message)s"))
        self._program = program
        self.move_to(folder)

    def move_to(self, folder: Folder) -> None:
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        assert self.formatter
        when = self.formatter.formatTime(record)
        message = printable(self.format(record), limit=8000)
        line = f"{when} {self._program}[{os.getpid()}] {record.levelname} {message}\n"
        try:
            if append_lines(self._folder, FILE, line.encode()) > _MAX_BYTES:
                _rotate(self._folder)
        except OSError as error:
            syslog.syslog(f"slurm-tpu {self._program}: {message} (the log is unwritable: {error})")


def start_logging(folder: Folder, program: str) -> SharedLog:
    handler = SharedLog(folder, program)
    logger = logging.getLogger("slurm_tpu")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]
    logger.propagate = False
    return handler


def _rotate(folder: Folder) -> None:
    paths = [folder.path / FILE, *(folder.path / f"{FILE}.{age + 1}" for age in range(_KEEP))]
    lock = folder.lock(f"{FILE}.lock")
    # Either error means that another process is rotating the log, or has just done so.
    with suppress(Timeout, FileNotFoundError), lock.acquire(timeout=0):
        if paths[0].stat().st_size > _MAX_BYTES:
            for age in reversed(range(_KEEP)):
                with suppress(FileNotFoundError):
                    paths[age].replace(paths[age + 1])
