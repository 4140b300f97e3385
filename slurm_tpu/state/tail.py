"""Reading only what the ledger has gained, so that the cost does not grow with its size."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from slurm_tpu.core.values.events import Event
from slurm_tpu.state.event_files import EventFile, list_files
from slurm_tpu.state.ledger import decode_lines


class Bookmark(Struct, frozen=True, omit_defaults=True):
    file: int = 0  # its number
    offset: int = 0
    inode: int = 0  # what earlier releases stored in place of the number


def read_on(state_dir: Path, mark: Bookmark) -> tuple[list[Event], Bookmark]:
    """Returns the events after the bookmark, and the next bookmark. Raises StateError.

    With no usable bookmark, it begins with the newest file.
    """
    files = list_files(state_dir)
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


def _is_marked(file: EventFile, mark: Bookmark) -> bool:
    if not mark.inode:
        return file.number == mark.file
    with suppress(OSError):
        return (file.folder / file.listed_as).stat().st_ino == mark.inode
    return False
