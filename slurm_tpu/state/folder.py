"""A folder that root and SlurmUser both write, without root locking the other out."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock

from slurm_tpu.errors import Error

Owner = tuple[int, int]  # uid, gid

PUBLIC = 0o644
# Whoever can open a lock file can hold the lock.
PRIVATE = 0o600


class StateError(Error):
    """The state on disk is as it was before."""


@dataclass(frozen=True)
class Folder:
    path: Path
    slurm_user: Owner | None = None

    def open(self, name: str, flags: int, mode: int) -> int:
        while True:
            path = self.ensure(name, mode)
            with suppress(FileNotFoundError):  # another process has just rotated it
                return os.open(path, flags | os.O_NOFOLLOW)

    def ensure(self, name: str, mode: int) -> Path:
        """Makes an empty file if there is none. It never exists with the wrong owner."""
        path = self.path / name
        if not os.path.lexists(path):
            with self._draft(name, b"", mode) as draft, suppress(FileExistsError):
                os.link(draft, path)
        return path

    def lock(self, name: str) -> BaseFileLock:
        """A new one each time, as a FileLock must not cross a fork."""
        return FileLock(self.ensure(name, PRIVATE), mode=PRIVATE)

    def replace(self, name: str, data: bytes, mode: int = PUBLIC) -> None:
        """Readers, and a crash, see the old contents or the new."""
        with self._draft(name, data, mode) as draft:
            os.replace(draft, self.path / name)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def error(self, name: str, cause: OSError) -> StateError:
        return StateError(
            f"cannot write {self.path / name}: {cause.strerror or cause};"
            " SlurmUser needs a writable folder there, with free space"
        )

    @contextmanager
    def _draft(self, name: str, data: bytes, mode: int) -> Iterator[str]:
        self._make(self.path, self.slurm_user)
        descriptor, draft = tempfile.mkstemp(dir=self.path, prefix=f".{name}.")
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, mode)
                if owner := self._owner():
                    os.fchown(descriptor, *owner)
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            yield draft
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def _owner(self) -> Owner | None:
        if os.geteuid() != 0:
            return None
        folder = self.path.stat()
        return (folder.st_uid, folder.st_gid) if folder.st_uid else self.slurm_user

    @classmethod
    def _make(cls, path: Path, owner: Owner | None) -> None:
        if path.is_dir():
            return
        cls._make(path.parent, None)
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)  # whatever root's umask
            if owner and os.geteuid() == 0:
                os.chown(path, *owner)
