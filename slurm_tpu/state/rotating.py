"""A file of lines that many processes append to, and any of them may rotate."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from slurm_tpu.state.folder import Folder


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
