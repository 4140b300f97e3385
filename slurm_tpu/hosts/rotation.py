"""Remembers the key that hosts have, so that the controller can still reach them after a rotation.

A host trusts only a controller that holds the host's own key. So the controller dials once more
with the previous key, and hands over the new one.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.core.model.site import Site
from slurm_tpu.slurm.credentials import CredentialError, Munge, NoMungeError, Sack
from slurm_tpu.state.folder import Folder

CURRENT, PREVIOUS = "current.key", "previous.key"
# Seconds for which a host that proves only the previous key is given the new one. The previous key
# may have leaked, and Slurm has given up on a host long before this.
HANDOVER_TIME = 3600


@dataclass(frozen=True)
class KeyHistory:
    """The key that the controller last dialled hosts with, and the one before it."""

    folder: Path

    def choose(self, newest: bytes, site: Site) -> bytes:
        """Returns the key that hosts should have.

        A new key file counts only once Slurm uses it. Hosts that changed over any sooner would be
        cut off until the admin restarts the daemons. A failed question therefore changes nothing,
        unless it can never be asked on this machine.
        """
        current = self._read(CURRENT)
        if current in (b"", newest):
            return newest
        try:
            return newest if is_in_force(newest, site) else current
        except NoMungeError:
            return newest
        except CredentialError:
            return current

    def record(self, key: bytes) -> None:
        """Notes the key that hosts are dialled with. Raises OSError."""
        folder, current = Folder(self.folder), self._read(CURRENT)
        if current != key:
            if current:
                folder.replace(PREVIOUS, current, 0o400)
            folder.replace(CURRENT, key, 0o400)

    def previous(self) -> bytes:
        """Returns the key from before a recent rotation, if any. An older one is deleted."""
        path = self.folder / PREVIOUS
        with suppress(OSError):
            if abs(time.time() - path.stat().st_mtime) < HANDOVER_TIME:
                return path.read_bytes()
            path.unlink()
        return b""

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError:
            return b""


def is_in_force(key: bytes, site: Site) -> bool:
    """Returns whether Slurm on this machine signs with the key. Raises CredentialError."""
    if site.auth == "slurm":
        return Sack(site.cluster_name.lower()).signs_with(key)
    return Munge((f"--socket={site.munge_socket}",) if site.munge_socket else ()).signs_with(key)
