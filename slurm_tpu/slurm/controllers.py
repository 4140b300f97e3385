"""Finds which of a site's several controllers is in control, and routes commands to it.

No command of Slurm's says which it is: `scontrol ping` shows a backup as UP while it only waits.
But the controller in control writes its position in slurm.conf to a `heartbeat` file, in the
StateSaveLocation that they all share.
"""

import re
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.site_conf import SiteConf, read_site_conf

_HEARTBEAT = struct.Struct("!QQ")  # the time, and the controller's position


@dataclass(frozen=True)
class Controllers:
    """The SlurmctldHosts of a slurm.conf."""

    conf: SiteConf

    @classmethod
    def read(cls, slurm_conf: Path) -> "Controllers":
        """Reads slurm.conf. One that cannot be read names no controller."""
        try:
            return cls(read_site_conf(slurm_conf))
        except UsageError:
            return cls(SiteConf(slurm_conf))

    @property
    def names(self) -> list[str]:
        """The primary's host name, then the backups'."""
        if hosts := self.conf.get_all("SlurmctldHost"):
            return [host.partition("(")[0] for host in hosts]
        older = (self.conf.get("ControlMachine"), self.conf.get("BackupController"))
        return [name for name in older if name]

    def last_in_control(self) -> str | None:
        """Returns the controller that last took control, or None if there is no backup.

        It is also None if the heartbeat cannot be read, as only SlurmUser and root may read it.
        The heartbeat's age is ignored, since some releases stop writing it at a reconfigure.
        """
        names = self.names
        if len(names) < 2:
            return None
        heartbeat = Path(self.conf.get("StateSaveLocation") or "/var/spool", "heartbeat")
        try:
            _, position = _HEARTBEAT.unpack_from(heartbeat.read_bytes())
            return names[int(position)]
        except (OSError, struct.error, IndexError):
            return None

    def this_machine(self) -> str | None:
        """Returns this machine's name among the controllers, matched as slurmctld matches it."""
        full = socket.gethostname()
        return next((name for name in self.names if name in (full, full.partition(".")[0])), None)


def is_up(name: str, ping: str) -> bool:
    """Returns whether the output of `scontrol ping` shows that controller as UP."""
    return bool(re.search(rf" at {re.escape(name)} is UP\b", ping))
