"""The event ledger: one JSON object a line, only ever appended to."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import SEEK_END
from typing import BinaryIO

import msgspec

from slurm_tpu.core.values.events import Event
from slurm_tpu.state.folder import Folder, StateError
from slurm_tpu.state.rotating import RotatingFile

FILE = "events.jsonl"
_MAX_BYTES = 16 << 20
_KEEP = 31
_BLOCK_BYTES = 256 << 10
# Up to this many names, searching a block for each is quicker than decoding it.
_FEW_SLICES = 32

_ENCODER = msgspec.json.Encoder()
_DECODER = msgspec.json.Decoder(Event)


@dataclass(frozen=True)
class Block:
    """Some whole lines of the ledger."""

    lines: bytes

    def events(self, slices: Collection[str] | None = None) -> list[Event]:
        """Those of these slices, or all, in the order written."""
        few = slices is not None and len(slices) <= _FEW_SLICES
        if few and not any(f'"{name}"'.encode() in self.lines for name in slices or ()):
            return []
        events = filter(None, map(decode_line, self.lines.split(b"\n")))
        return [event for event in events if slices is None or event.slice in slices]


class Ledger:
    def __init__(self, folder: Folder, max_bytes: int = _MAX_BYTES) -> None:
        self._file = RotatingFile(folder, FILE, max_bytes, _KEEP)

    def append(self, events: Sequence[Event]) -> None:
        try:
            if events:
                self._file.append(_ENCODER.encode_lines(events))
        except OSError as error:
            raise self._file.folder.error(FILE, error) from error

    def read(self) -> Iterator[Event]:
        """Every event, as written. Skips a torn line, or one of a kind from a later release."""
        try:
            for path in self._file.paths():
                with path.open("rb") as lines:
                    yield from filter(None, map(decode_line, lines))
        except OSError as error:
            raise StateError(f"cannot read {error.filename}: {error.strerror}") from error

    def read_backwards(self) -> Iterator[Block]:
        """Its blocks, the newest first, so that a reader can stop when it has gone far enough."""
        try:
            with ExitStack() as stack:
                files = [stack.enter_context(path.open("rb")) for path in self._file.paths()]
                for file in reversed(files):
                    yield from _blocks_from_end(file)
        except OSError as error:
            raise StateError(f"cannot read {error.filename}: {error.strerror}") from error


def _blocks_from_end(file: BinaryIO) -> Iterator[Block]:
    end = file.seek(0, SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK_BYTES))
        # The line that the cut falls in belongs to the next block. No event is a block long.
        skipped = len(file.readline(end - start)) if start else 0
        start += skipped if skipped < end - start else 0
        file.seek(start)
        yield Block(file.read(end - start))
        end = start


def decode_line(line: bytes) -> Event | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
