"""Which process drives which slice.

A claim is a lock on one byte of one file. So the kernel drops it the moment its process dies,
it outlives a lost cache, and ten thousand of them take one file descriptor.
"""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterable

from slurm_tpu.state.folder import PRIVATE, Folder

FILE = "claims.lock"
# No slice has these names.
SWEEP = "making a pass"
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
    offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True
