"""The event ledger: one JSON object a line, only ever appended to."""

from collections.abc import Iterator, Sequence

import msgspec

from slurm_tpu.core.values.events import Event
from slurm_tpu.state.folder import Folder, StateError
from slurm_tpu.state.rotating import RotatingFile

FILE = "events.jsonl"
_MAX_BYTES = 16 << 20
_KEEP = 31

_ENCODER = msgspec.json.Encoder()
_DECODER = msgspec.json.Decoder(Event)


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
        """In the order written. Skips a torn line, or one of a kind that a later release added."""
        try:
            for path in self._file.paths():
                with path.open("rb") as lines:
                    yield from filter(None, map(decode_line, lines))
        except OSError as error:
            raise StateError(f"cannot read {error.filename}: {error.strerror}") from error


def decode_line(line: bytes) -> Event | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
