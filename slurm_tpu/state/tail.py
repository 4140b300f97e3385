"""Reading only what the ledger has gained, so that the cost does not grow with its size."""

from contextlib import ExitStack, suppress
from os import fstat
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from slurm_tpu.core.values.events import Event
from slurm_tpu.state import ledger


class Bookmark(Struct, frozen=True):
    """A file keeps its inode when it is rotated."""

    inode: int = 0
    offset: int = 0


def read_on(state_dir: Path, mark: Bookmark) -> tuple[list[Event], Bookmark]:
    """With no usable bookmark, it begins with the newest file. Raises OSError."""
    events: list[Event] = []
    with ExitStack() as stack:
        files: list[BinaryIO] = []
        for name in (f"{ledger.FILE}.1", ledger.FILE):
            with suppress(FileNotFoundError):
                files.append(stack.enter_context((state_dir / name).open("rb")))
        inodes = [fstat(file.fileno()).st_ino for file in files]
        for file in files[inodes.index(mark.inode) if mark.inode in inodes else -1 :]:
            found = fstat(file.fileno())
            resumed = found.st_ino == mark.inode and found.st_size >= mark.offset
            start = file.seek(mark.offset if resumed else 0)
            # The last line may still be on its way.
            whole, newline, _ = file.read().rpartition(b"\n")
            events += filter(None, map(ledger.decode_line, whole.splitlines()))
            mark = Bookmark(found.st_ino, start + len(whole) + len(newline))
    return events, mark
