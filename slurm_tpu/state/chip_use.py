"""The file in which the driver keeps what it last heard of running jobs' chips.

It is apart from the cache, which every call of resume reads. Losing it loses little, as hosts keep
their own record.
"""

from dataclasses import dataclass

import msgspec
from msgspec import Struct

from slurm_tpu.core.model.chips import Reading, Readings
from slurm_tpu.core.model.events import Event
from slurm_tpu.state.folder import Folder

FILE = "chip-use.json"


class EndedRun(Struct, frozen=True):
    """A job's run or a slice's boot that has ended, and about which its hosts are still asked."""

    event: Event  # its JOB_ENDED, or the FAILED of its slice
    wants_logs: bool
    last_reading: Reading | None = None
    tries: int = 0
    failure: str = ""  # of the last try


class Collected(Struct, frozen=True):
    readings: Readings = {}
    ended: tuple[EndedRun, ...] = ()


@dataclass(frozen=True)
class ChipUseFile:
    folder: Folder

    def read(self) -> Collected:
        """Returns nothing if the file cannot be read, so that chip use shows as unknown."""
        try:
            return msgspec.json.decode((self.folder.path / FILE).read_bytes(), type=Collected)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return Collected()

    def write(self, collected: Collected) -> None:
        """Raises StateError."""
        try:
            self.folder.replace(FILE, msgspec.json.encode(collected))
        except OSError as error:
            raise self.folder.error(FILE, error) from error
