"""The event log: one JSON object a line, in files that are never rewritten or deleted.

Events are appended to events.jsonl. When that is full it becomes events-NUMBER.jsonl, which is
later compressed. A file's number is known before it is renamed, so a reader needs no lock.
"""

import fcntl
import gzip
import os
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
from filelock import Timeout
from msgspec import Struct

from slurm_tpu.core.model.events import Event
from slurm_tpu.state.folder import PRIVATE, Folder, StateError, unreadable
from slurm_tpu.state.logs import append_lines

FILE = "events.jsonl"
APPEND_LOCK = "events.append.lock"
_RENAME_LOCK = f"{FILE}.lock"

_NUMBERED = re.compile(r"events-([0-9]{6,})\.jsonl(\.gz)?")
_BY_AGE = re.compile(r"events\.jsonl\.([0-9]+)")  # as earlier releases rotated it: 1 is the newest
_LEADER = re.compile(r"([0-9]{1,10})[_+]")
_FLOCK = struct.Struct("hhqqi4x")

_MAX_BYTES = 4 << 20
_BLOCK_BYTES = 256 << 10
# Up to this many words, searching for each is quicker than decoding every line.
_FEW_WORDS = 32

_ENCODER = msgspec.json.Encoder()
_DECODER = msgspec.json.Decoder(Event)


@dataclass(frozen=True)
class _EventFile:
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


class _Index(Struct, frozen=True):
    """What a compressed file mentions, so that a reader can skip it without opening it."""

    size: int  # before compression
    slices: dict[str, int]  # the most hosts that each had
    jobs: frozenset[int]
    pools: frozenset[str]
    leaders: frozenset[int] = frozenset()  # the ids of arrays and of heterogeneous jobs


class Segment:
    """The events of one file, which is read only when they are needed. Raises StateError."""

    def __init__(self, file: _EventFile, before_read: Callable[[], None]) -> None:
        self._file = file
        self._before_read = before_read

    def events(self, slices: Collection[str] | None = None) -> list[Event]:
        """Returns the events of these slices, or all, in the order written."""
        return _of_slices(self.read(), slices) if self.may_name(slices) else []

    def events_of_jobs(self, ids: Collection[int]) -> list[Event]:
        if self.index and self.index.jobs.isdisjoint(ids):
            return []
        return [e for e in _search(self.read(), [str(id_) for id_ in ids]) if e.is_about(ids)]

    def parts_of(self, leader: int) -> dict[int, str]:
        """Returns the name of each task or component of that job, such as 17_3, by its own id."""
        if self.index and leader not in self.index.leaders:
            return {}
        found = _search(self.read(), [f'"{leader}_', f'"{leader}+'])
        return {event.job: event.job_name for event in found if _leader(event) == leader}

    def slices(self) -> dict[str, int]:
        """Returns the slices that it names, each with the most hosts that it had."""
        return (self.index or _index_of(self.read())).slices

    def may_name(self, slices: Collection[str] | None) -> bool:
        return slices is None or not self.index or not self.index.slices.keys().isdisjoint(slices)

    def read(self) -> bytes:
        self._before_read()
        return self._file.read()

    @cached_property
    def content(self) -> bytes:
        """The file's lines, kept so that all of its blocks are cut from one reading."""
        return self.read()

    @cached_property
    def index(self) -> _Index | None:
        """The index that was saved beside the file, or None if the file must be searched."""
        file = self._file
        if file.listed_as != file.compressed_name:
            return None
        try:
            return msgspec.json.decode((file.folder / file.index_name).read_bytes(), type=_Index)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return None


@dataclass(frozen=True)
class Block:
    """The lines that begin in one stretch of a segment."""

    segment: Segment
    start: int

    def events(self, slices: Collection[str] | None = None) -> list[Event]:
        """Returns the events of these slices, or all, in the order written."""
        return _of_slices(self._lines(), slices) if self.segment.may_name(slices) else []

    def events_of_pools(self, pools: Collection[str]) -> list[Event]:
        if self.segment.index and self.segment.index.pools.isdisjoint(pools):
            return []
        return [e for e in _search(self._lines(), _quoted(pools)) if e.pool in pools]

    def _lines(self) -> bytes:
        content = self.segment.content

        def next_line(at: int) -> int:
            return content.find(b"\n", at - 1) + 1 or len(content) if at else 0

        return content[next_line(self.start) : next_line(self.start + _BLOCK_BYTES)]


class EventLog:
    def __init__(
        self,
        folder: Folder,
        max_bytes: int = _MAX_BYTES,
        before_read: Callable[[], None] = lambda: None,
    ) -> None:
        """`before_read` is called before each file is read, and may raise to limit the work."""
        self._before_read = before_read
        self._folder = folder
        self._max_bytes = max_bytes

    def append(self, events: Sequence[Event]) -> None:
        if not events:
            return
        folder = self._folder
        try:
            with _appending(folder):
                size = append_lines(folder, FILE, _ENCODER.encode_lines(events))
            if size > self._max_bytes:
                with _renaming(folder) as alone:
                    if alone:
                        _number_full_files(folder, self._max_bytes)
        except OSError as error:
            raise folder.error(FILE, error) from error

    def compress_one(self) -> bool:
        """Compresses the oldest full file that is still plain, and returns whether it did.

        This is no part of `append`, which a create waits for. Raises StateError.
        """
        folder = self._folder
        *full, _ = _list_files(folder.path)
        if all(file.listed_as == file.compressed_name for file in full):
            return False
        try:
            with _renaming(folder) as alone:
                return alone and self._compress_oldest()
        except OSError as error:
            raise folder.error("events-*.jsonl.gz", error) from error

    def segments(self) -> list[Segment]:
        """Returns a segment for each file, oldest first."""
        return [Segment(file, self._before_read) for file in _list_files(self._folder.path)]

    def read(self) -> Iterator[Event]:
        """Yields every event in order. Skips torn lines, and kinds that a later release added."""
        for segment in self.segments():
            yield from segment.events()

    def read_backwards(self) -> Iterator[Block]:
        """Yields the blocks, newest first, so that a reader can stop when it has enough."""
        segments = self.segments()
        while segments:
            segment = segments.pop()  # so that its content is freed with its last block
            size = segment.index.size if segment.index else len(segment.content)
            yield from (Block(segment, start) for start in reversed(range(0, size, _BLOCK_BYTES)))

    def _compress_oldest(self) -> bool:
        """Compresses the oldest plain file, and returns whether it did.

        The plain file is deleted only once the compressed one is on disk, so a crash loses nothing.
        """
        folder = self._folder
        _number_full_files(folder, self._max_bytes)
        files = _list_files(folder.path)
        file = next((each for each in files if each.listed_as == each.plain_name), None)
        if file is None or _anyone_appends(folder):
            return False
        for draft in folder.path.glob(".events-*"):  # of a process that was killed here
            draft.unlink()
        content = file.read()
        folder.replace(file.index_name, _ENCODER.encode(_index_of(content)))
        folder.replace(file.compressed_name, gzip.compress(content, compresslevel=6))
        (folder.path / file.plain_name).unlink()
        return True


class Bookmark(Struct, frozen=True, omit_defaults=True):
    """How far a reader has come, so that its next read costs only what the log has gained."""

    file: int = 0  # its number
    offset: int = 0
    inode: int = 0  # what earlier releases stored in place of the number


def read_on(state_dir: Path, mark: Bookmark) -> tuple[list[Event], Bookmark]:
    """Returns the events after the bookmark, and the next bookmark. Raises StateError.

    With no usable bookmark, it begins with the newest file.
    """
    files = _list_files(state_dir)
    marked = next((at for at, file in enumerate(files) if _is_marked(file, mark)), None)
    unread, offset = (files[-1:], 0) if marked is None else (files[marked:], mark.offset)
    # A bookmark follows the end of a line, unless the file has been deleted and begun again.
    if offset and not unread[0].read(offset - 1).startswith(b"\n"):
        offset = 0
    events: list[Event] = []
    for file in unread:
        whole, newline, _ = file.read(offset).rpartition(b"\n")  # the rest is still on its way
        events += decode_lines(whole.split(b"\n"))
        mark, offset = Bookmark(file.number, offset + len(whole) + len(newline)), 0
    return events, mark


def decode_lines(lines: Iterable[bytes]) -> Iterator[Event]:
    """Yields the event of each line that holds one."""
    for line in lines:
        try:
            yield _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue


def _index_of(content: bytes) -> _Index:
    slices: dict[str, int] = {}
    jobs, pools, leaders = set[int](), set[str](), set[int]()
    for event in decode_lines(content.split(b"\n")):
        slices[event.slice] = max(event.hosts, slices.get(event.slice, 0))
        jobs.update((event.job, *event.beside))
        pools.add(event.pool)
        leaders.add(_leader(event))
    return _Index(len(content), slices, frozenset(jobs), frozenset(pools), frozenset(leaders))


def _leader(event: Event) -> int:
    found = _LEADER.match(event.job_name)
    return int(found[1]) if found else 0


def _of_slices(content: bytes, slices: Collection[str] | None) -> list[Event]:
    if slices is None:
        return list(decode_lines(content.split(b"\n")))
    return [event for event in _search(content, _quoted(slices)) if event.slice in slices]


def _quoted(names: Iterable[str]) -> list[str]:
    return [f'"{name}"' for name in names]


def _search(content: bytes, words: Sequence[str]) -> Iterator[Event]:
    """Yields at least the events whose lines hold one of the words, in the order written."""
    if len(words) > _FEW_WORDS:
        return decode_lines(content.split(b"\n"))
    ends: dict[int, int] = {}
    for word in map(str.encode, words):
        end = 0
        while (at := content.find(word, end)) >= 0:
            end = content.find(b"\n", at) + 1 or len(content)
            ends[content.rfind(b"\n", 0, at) + 1] = end
    return decode_lines(content[start : ends[start]] for start in sorted(ends))


def _is_marked(file: _EventFile, mark: Bookmark) -> bool:
    if not mark.inode:
        return file.number == mark.file
    with suppress(OSError):
        return (file.folder / file.listed_as).stat().st_ino == mark.inode
    return False


def _list_files(folder: Path) -> list[_EventFile]:
    """Returns the files, oldest first. The last is events.jsonl, which may not exist yet."""
    files = _list_once(folder)
    # A listing that is made during a rename may miss the file, or have it twice.
    while (again := _list_once(folder)) != files:
        files = again
    return files


def _list_once(folder: Path) -> list[_EventFile]:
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
    return [_EventFile(folder, number, name) for number, name in sorted(numbered.items())]


def _number_full_files(folder: Folder, max_bytes: int) -> None:
    """Gives each full file its number, oldest first. Call it inside `_renaming`."""
    for file in _list_files(folder.path):
        path = folder.path / file.listed_as
        with suppress(FileNotFoundError):  # nothing has been appended since the last rename
            if _BY_AGE.fullmatch(path.name) or (
                path.name == FILE and path.stat().st_size > max_bytes
            ):
                path.rename(folder.path / file.plain_name)


@contextmanager
def _renaming(folder: Folder) -> Iterator[bool]:
    """Yields whether this is now the one process that may rename and compress. It never waits."""
    try:
        held = folder.lock(_RENAME_LOCK).acquire(timeout=0)
    except Timeout:
        yield False
        return
    with held:
        yield True


@contextmanager
def _appending(folder: Folder) -> Iterator[None]:
    """Shows that this process may still write to a file that has just been renamed.

    The lock is shared, and is only ever tested, so a process that is stopped blocks no writer.
    """
    with open(folder.open(APPEND_LOCK, os.O_RDWR, PRIVATE), "rb") as lock:
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
        yield


def _anyone_appends(folder: Folder) -> bool:
    """Returns whether some process is inside `_appending`."""
    with open(folder.open(APPEND_LOCK, os.O_RDWR, PRIVATE), "rb") as lock:
        whole = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind: int = _FLOCK.unpack(fcntl.fcntl(lock, fcntl.F_OFD_GETLK, whole))[0]
    return kind != fcntl.F_UNLCK


def _decompress(data: bytes) -> bytes:
    if not data:
        raise EOFError("it is empty")
    return gzip.decompress(data)
