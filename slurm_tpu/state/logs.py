"""The log that all our processes share."""

import logging
import os
import syslog
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from slurm_tpu.state.folder import Folder
from slurm_tpu.words import printable

# MERGED: A file of lines that many processes append to, and any of them may rotate.


def append_lines(folder: Folder, name: str, lines: bytes) -> int:
    """Appends in one write, so that processes need no lock. Returns the size. Raises OSError."""
    descriptor = folder.open(name, os.O_RDWR | os.O_APPEND)
    with open(descriptor, "ab") as file:
        size = os.fstat(descriptor).st_size
        # A full disk may have cut the last line short. It must not spoil the next one.
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        file.write(b"\n" + lines if torn else lines)
    return size + len(lines)


@dataclass(frozen=True)
class RotatingFile:
    folder: Folder
    name: str
    max_bytes: int
    keep: int  # older files, NAME.1 being the newest

    def append(self, lines: bytes) -> None:
        """Raises OSError."""
        if append_lines(self.folder, self.name, lines) > self.max_bytes:
            self._rotate()

    def _rotate(self) -> None:
        lock = self.folder.lock(f"{self.name}.lock")
        # Either error means that another process is at it, or has just done it.
        with suppress(Timeout, FileNotFoundError), lock.acquire(timeout=0):
            if self._path(0).stat().st_size > self.max_bytes:
                for age in range(self.keep - 1, -1, -1):
                    with suppress(FileNotFoundError):
                        self._path(age).replace(self._path(age + 1))

    def _path(self, age: int) -> Path:
        return self.folder.path / (f"{self.name}.{age}" if age else self.name)


FILE = "slurm-tpu.log"
_MAX_BYTES = 10 << 20
_KEEP = 5


class SharedLog(logging.Handler):
    """One line a message, whatever is in it. Falls back on syslog, so nothing goes unsaid."""

    def __init__(self, folder: Folder, program: str) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(message)s"))
        self._program = program
        self.move_to(folder)

    def move_to(self, folder: Folder) -> None:
        self._file = RotatingFile(folder, FILE, _MAX_BYTES, _KEEP)

    def emit(self, record: logging.LogRecord) -> None:
        assert self.formatter
        when = self.formatter.formatTime(record)
        message = printable(self.format(record), limit=8000)
        line = f"{when} {self._program}[{os.getpid()}] {record.levelname} {message}\n"
        try:
            self._file.append(line.encode())
        except OSError as error:
            syslog.syslog(f"slurm-tpu {self._program}: {message} (the log is unwritable: {error})")


def start_logging(folder: Folder, program: str) -> SharedLog:
    handler = SharedLog(folder, program)
    logger = logging.getLogger("slurm_tpu")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]
    logger.propagate = False
    return handler
