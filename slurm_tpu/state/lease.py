"""Locks that another process can take over once their holder is stopped, or its machine is dead.

The kernel frees the lock of a killed process, but not that of a stopped one, and on NFS 3 not that
of a dead machine. A successor therefore deletes the lock file and locks a new one.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from filelock import Timeout

from slurm_tpu.state.folder import PRIVATE, Folder

DRIVER, STANDBY = "driver", "standby"
# Seconds between a holder's renewals, and without one before its lease may be taken over.
RENEW_EVERY, EXPIRES_AFTER = 1, 15


class Lock:
    """A `filelock` whose holder can tell that the file has been replaced. Raises OSError."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._path = folder.path / name
        self._held = ExitStack()
        self._inode: int | None = None

    def acquire(self, timeout: float = 0) -> bool:
        try:
            lock = self._folder.lock(self._path.name)
            inode = self._present_inode()
            self._held.enter_context(lock.acquire(timeout=timeout, poll_interval=0.005))
        except Timeout:
            return False
        self._inode = inode
        if not self.is_held():  # the file was replaced meanwhile
            self.release()
        return self._inode is not None

    def is_held(self) -> bool:
        return self._inode is not None and self._inode == self._present_inode()

    def release(self) -> None:
        self._inode = None
        self._held.close()

    def revoke(self) -> None:
        """Takes the lock from the process that holds it."""
        self._path.unlink(missing_ok=True)

    def _present_inode(self) -> int | None:
        """Opens the file, because NFS may answer a plain `stat` from its cache."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_ino
        except OSError:
            return None


class Lease:
    """A duty that one process at a time has, for as long as it renews NAME.holder.

    The holder has a priority. A process with a higher one asks for the lease with NAME.wanted.
    """

    def __init__(self, folder: Folder, name: str, monotonic: Callable[[], float]) -> None:
        self._folder = folder
        self._lock = Lock(folder, f"{name}.lock")
        self._holder = folder.path / f"{name}.holder"
        self._wanted = folder.path / f"{name}.wanted"
        self._monotonic = monotonic
        self._priority: int | None = None  # as last published
        self._renewals = 0
        self._last_change: tuple[bytes, float] | None = None  # NAME.holder, and when it was new
        self.has_seen_a_renewal = False  # by another holder

    def take(self, priority: int) -> bool:
        """Returns whether this process has the lease, now or still. Raises StateError.

        The first call after the lease was lost returns False, so that no holder overlooks that.
        """
        try:
            if not self._lock.is_held() and not self._acquire(priority):
                return False
        except OSError as error:
            raise self._folder.error(self._holder.with_suffix(".lock").name, error) from error
        if priority != self._priority:
            self._priority = priority
            self.renew()
        return True

    def holder_priority(self) -> int | None:
        """Returns another holder's priority, or None if the lease is free. Raises StateError.

        A lease that has not been renewed for long enough is revoked here, and so is free.
        """
        try:
            if not self._lock.acquire():
                return self._watch_holder()
        except OSError as error:
            raise self._folder.error(self._holder.with_suffix(".lock").name, error) from error
        self.release()
        return None

    def renew(self) -> None:
        """Shows that the holder is alive. A holder that cannot write will be replaced."""
        if self._lock.is_held():
            self._renewals += 1
            line = f"{self._priority} {os.getpid()} {os.uname().nodename} {self._renewals}"
            with suppress(OSError):
                descriptor = self._folder.open(self._holder.name, os.O_WRONLY, PRIVATE)
                with open(descriptor, "wb") as file:  # in place, so that a full disk allows it
                    file.write(f"{line:<127}\n".encode())

    def is_held(self) -> bool:
        return self._lock.is_held()

    def is_wanted(self) -> bool:
        """Returns whether a process with a higher priority has asked for the lease."""
        return os.path.exists(self._wanted)

    def release(self) -> None:
        self._lock.release()
        self._priority = self._last_change = None
        self.has_seen_a_renewal = False

    def _acquire(self, priority: int) -> bool:
        if self._priority is not None:  # another process has taken the lease over, and may be done
            self.release()
            return False
        if not self._lock.acquire():
            holder = self._watch_holder()
            if holder is not None:
                if holder < priority:
                    self._folder.ensure(self._wanted.name, PRIVATE)
                return False
            if not self._lock.acquire():
                return False
        self._wanted.unlink(missing_ok=True)
        return True

    def _watch_holder(self) -> int | None:
        """Returns the holder's priority, or frees the lease if the holder has stopped renewing.

        Only this process's own steady clock counts, so no other clock can be wrong about that.
        """
        try:
            line = self._holder.read_bytes()
        except FileNotFoundError:
            line = b""
        now = self._monotonic()
        if self._last_change is None or self._last_change[0] != line:
            self.has_seen_a_renewal |= self._last_change is not None
            self._last_change = line, now
        if now >= self._last_change[1] + EXPIRES_AFTER:
            self._lock.revoke()
            self._last_change = None
            return None
        priority = line.partition(b" ")[0]
        return int(priority) if priority.isdigit() else 0
