"""Makes edits that can be undone, even after a kill, and keeps a copy of each file."""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from slurm_tpu.errors import Error
from slurm_tpu.install.edits import Edit
from slurm_tpu.state.folder import PRIVATE, Folder

# It is root's alone, unlike state_dir, because root writes what it finds there into Slurm's files.
FOLDER = Path("/etc/slurm-tpu-install")
_UNFINISHED = "unfinished.json"


class Journal:
    """The edits that slurmctld has not yet been seen to run with."""

    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)
        self.file = folder / _UNFINISHED
        self.copies = folder / time.strftime("%Y-%m-%dT%H%M%S")

    @property
    def is_unfinished(self) -> bool:
        return self.file.exists()

    def make(self, edits: Sequence[Edit]) -> None:
        """Records the edits, and then makes them."""
        try:
            for edit in edits:
                if edit.before:
                    copy = self.copies / edit.path.lstrip("/")
                    Folder(copy.parent).replace(copy.name, edit.before.content, PRIVATE)
            self._folder.replace(_UNFINISHED, msgspec.json.encode([*self._read(), *edits]), PRIVATE)
        except OSError as error:
            raise Error(f"cannot keep copies in {self._folder.path}: {error.strerror}") from None
        for edit in edits:
            edit.make()

    def finish(self) -> None:
        self.file.unlink(missing_ok=True)

    def undo(self) -> None:
        """Undoes the edits, those of a killed run too. A file that was changed since is left."""
        for edit in reversed(self._read()):
            if edit.inverse.is_due():
                edit.inverse.make()
        self.finish()

    def _read(self) -> list[Edit]:
        try:
            return msgspec.json.decode(self.file.read_bytes(), type=list[Edit])
        except FileNotFoundError:
            return []
        except msgspec.DecodeError as error:
            raise Error(f"{self.file} is damaged ({error}); remove it") from None


def has_unfinished_run() -> bool:
    """Returns whether a run was killed half way. Only root can tell, so others get False."""
    return os.path.exists(FOLDER / _UNFINISHED)


@contextmanager
def locked() -> Iterator[Journal]:
    """Yields this machine's journal. Raises Error if another install or uninstall has it."""
    try:
        FOLDER.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(FOLDER, os.O_RDONLY)
    except OSError as error:
        raise Error(f"cannot write to {FOLDER}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error("another install or uninstall is running; wait for it to end") from None
        yield Journal(FOLDER)
    finally:
        os.close(descriptor)
