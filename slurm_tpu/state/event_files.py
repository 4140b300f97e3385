"""The files of the event log, none of which is ever deleted.

Events are appended to events.jsonl. When that is full it becomes events-NUMBER.jsonl, which is
later compressed. A file's number is known before it is renamed, so a reader needs no lock.
"""

import fcntl
import gzip
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from slurm_tpu.state.folder import PRIVATE, Folder, StateError, unreadable

FILE = "events.jsonl"
APPEND_LOCK = "events.append.lock"
_RENAME_LOCK = f"{FILE}.lock"

_NUMBERED = re.compile(r"events-([0-9]{6,})\.jsonl(\.gz)?")
_BY_AGE = re.compile(r"events\.jsonl\.([0-9]+)")  # as earlier releases rotated it: 1 is the newest
_FLOCK = struct.Struct("hhqqi4x")


@dataclass(frozen=True)
class EventFile:
    folder: Path
    number: int
    listed_as: str

    @property
    def plain_name(self) -> str:
        return f"events-{self.number:06}.jsonl"

    @property
    def compressed_name(self) -> str:
        return f"{self.plain_name}.gz"

    @property
    def index_name(self) -> str:
        return f"events-{self.number:06}.index.json"

    def read(self, offset: int = 0) -> bytes:
        """Returns its lines from `offset`, whatever it has been renamed to. Raises StateError."""
        if not _NUMBERED.fullmatch(self.listed_as):
            content = self._read_as(self.listed_as, offset)
            # If it has its number by now, a newer file may have had the listed name.
            if not self._is_numbered():
                return content or b""
        content = self._read_as(self.plain_name, offset)
        if content is None:
            content = self._read_as(self.compressed_name, offset)
        return content or b""

    def _is_numbered(self) -> bool:
        return any(os.path.exists(self.folder / n) for n in (self.plain_name, self.compressed_name))

    def _read_as(self, name: str, offset: int) -> bytes | None:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                if name == self.compressed_name:
                    return _decompress(file.read())[offset:]
                file.seek(offset)
                return file.read()
        except FileNotFoundError:
            return None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            advice = "restore it, or move it away to do without its events"
            raise StateError(f"{path} is damaged ({error}); {advice}") from error
        except OSError as error:
            raise unreadable(path, error) from error


def _decompress(data: bytes) -> bytes:
    if not data:
        raise EOFError("it is empty")
    return gzip.decompress(data)


def list_files(folder: Path) -> list[EventFile]:
    """Returns the files, oldest first. The last is events.jsonl, which may not exist yet."""
    files = _list_once(folder)
    # A listing that is made during a rename may miss the file, or have it twice.
    while (again := _list_once(folder)) != files:
        files = again
    return files


def _list_once(folder: Path) -> list[EventFile]:
    try:
        names = sorted(os.listdir(folder), reverse=True)
    except FileNotFoundError:
        names = []
    except OSError as error:
        raise unreadable(folder, error) from error
    # After a crash a file may be both compressed and plain. The plain one sorts last, and counts.
    numbered = {int(found[1]): name for name in names if (found := _NUMBERED.fullmatch(name))}
    ages = {int(found[1]): name for name in names if (found := _BY_AGE.fullmatch(name))}
    unnumbered = [*(ages[age] for age in sorted(ages, reverse=True)), FILE]
    numbered |= dict(enumerate(unnumbered, start=max(numbered, default=0) + 1))
    return [EventFile(folder, number, name) for number, name in sorted(numbered.items())]


def number_full_files(folder: Folder, max_bytes: int) -> None:
    """Gives each full file its number, oldest first. Call it while `renaming`."""
    for file in list_files(folder.path):
        path = folder.path / file.listed_as
        with suppress(FileNotFoundError):  # nothing has been appended since the last rename
            if _BY_AGE.fullmatch(path.name) or (
                path.name == FILE and path.stat().st_size > max_bytes
            ):
                path.rename(folder.path / file.plain_name)


@contextmanager
def renaming(folder: Folder) -> Iterator[bool]:
    """Yields whether this is now the one process that may rename and compress. It never waits."""
    try:
        held = folder.lock(_RENAME_LOCK).acquire(timeout=0)
    except Timeout:
        yield False
        return
    with held:
        yield True


@contextmanager
def appending(folder: Folder) -> Iterator[None]:
    """Shows that this process may still write to a file that has just been renamed.

    The lock is shared, and is only ever tested, so a process that is stopped blocks no writer.
    """
    with open(folder.open(APPEND_LOCK, os.O_RDWR, PRIVATE), "rb") as lock:
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
        yield


def anyone_appends(folder: Folder) -> bool:
    with open(folder.open(APPEND_LOCK, os.O_RDWR, PRIVATE), "rb") as lock:
        whole = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind: int = _FLOCK.unpack(fcntl.fcntl(lock, fcntl.F_OFD_GETLK, whole))[0]
    return kind != fcntl.F_UNLCK
