"""Which process drives which slice.

A claim is a lock on a range of one empty file. So the kernel drops it the moment its process dies,
it outlives a lost cache, and ten thousand of them take one file descriptor. The range starts at a
hash of the name. Its length is the process id, which the kernel does not give for such a lock.
"""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from slurm_tpu.state.folder import PRIVATE, Folder

FILE = "claims.lock"
# No slice has these names.
PASS = "making a pass"
WATCH = "staying to make more"

_FLOCK = struct.Struct("hhqqi4x")


class Claims:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._held: set[str] = set()

    def take(self, names: Iterable[str]) -> frozenset[str]:
        """Those of the names that are now ours, without waiting. Raises StateError."""
        try:
            descriptor = self._open()
            wanted = frozenset(names)
            for name in wanted - self._held:
                if _lock(descriptor, name, fcntl.F_WRLCK):
                    self._held.add(name)
        except OSError as error:
            raise self._folder.error(FILE, error) from error
        return wanted & self._held

    def holders(self, names: Iterable[str]) -> dict[str, int]:
        """For each of the names that another process has claimed, its id. Raises StateError."""
        try:
            if not (self._folder.path / FILE).exists():
                return {}  # and a dry run leaves no file
            descriptor = self._open()
            return {name: pid for name in names if (pid := _holder(descriptor, name))}
        except OSError as error:
            raise self._folder.error(FILE, error) from error

    def stopped_holders(self, names: Iterable[str]) -> dict[str, int]:
        """Those holders that Ctrl-Z, a signal or a debugger has stopped."""
        holders = self.holders(names)
        stopped = set(filter(_is_stopped, set(holders.values())))
        return {name: pid for name, pid in holders.items() if pid in stopped}

    def release(self, names: Iterable[str]) -> None:
        for name in self._held.intersection(names):
            assert self._descriptor is not None
            _lock(self._descriptor, name, fcntl.F_UNLCK)
            self._held.remove(name)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._held.clear()

    def _open(self) -> int:
        # Locks on a file that has been deleted keep nobody out.
        if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
            self.close()
        if self._descriptor is None:
            self._descriptor = self._folder.open(FILE, os.O_RDWR, PRIVATE)
        return self._descriptor


def _lock(descriptor: int, name: str, kind: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _range(name, kind, os.getpid()))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _holder(descriptor: int, name: str) -> int:
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _range(name, fcntl.F_WRLCK, 1))
    kind, _, _, length, _ = _FLOCK.unpack(answer)
    return 0 if kind == fcntl.F_UNLCK else int(length)


def _range(name: str, kind: int, length: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, _offset(name), length, 0)


@cache
def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")


def _is_stopped(pid: int) -> bool:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False  # it has just ended, or runs on the other controller
    return stat.rpartition(b") ")[2][:1] in (b"T", b"t")
