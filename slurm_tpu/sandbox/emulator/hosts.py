"""The hook that puts real machines behind the emulator's addresses."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class BootedVm:
    """One VM of a TPU, for the length of one boot."""

    id: str  # names its boot disk: the same after a stop and a start
    hostname: str
    address: str  # the metadata server knows it by this source address
    project: str
    zone: str
    tpu: str
    worker: int
    accelerator_type: str
    chips: int  # on this host
    metadata: dict[str, str]
    disks: tuple[str, ...]
    has_docker: bool = True
    peers: tuple[tuple[str, str], ...] = ()  # names and addresses that internal DNS gives it


class Hosts(Protocol):
    """Boots and halts real machines. The server calls it on separate threads, so it may block.

    Calls for one worker of one TPU name come in order; all others come side by side.
    """

    def boot(self, host: BootedVm) -> None:
        """Power on and launch the startup script. The TPU has just turned READY."""

    def halt(self, host: BootedVm) -> None:
        """Power off, and keep the disk."""

    def discard(self, host: BootedVm) -> None:
        """Delete the disk of a halted host."""
