"""Runs commands as SlurmUser, with as bare an environment as slurmctld gives its programs."""

import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm.site_conf import SiteConf
from slurm_tpu.state.folder import Owner

_DISPLAY_VARIABLES = ("LANG", "LC_ALL", "NO_COLOR", "TERM")


@dataclass(frozen=True)
class SlurmUser:
    account: pwd.struct_passwd
    program: Path  # slurm-tpu
    slurm_conf: Path

    @classmethod
    def of(cls, site: SiteConf, program: Path) -> "SlurmUser":
        name = site.get("SlurmUser") or "root"
        try:
            account = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
        except KeyError:
            raise UsageError(
                f"this machine has no account for the SlurmUser {name}; run this on the controller"
            ) from None
        return cls(account, program, site.path)

    @property
    def name(self) -> str:
        return self.account.pw_name

    @property
    def owner(self) -> Owner:
        return self.account.pw_uid, self.account.pw_gid

    def can_write_in(self, folder: Path) -> bool:
        return not self._run(["test", "-d", folder, "-a", "-w", folder], capture=True).returncode

    def slurm_tpu(
        self, *arguments: str | Path, capture: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs one of our commands, which so has that user's files and Google credentials."""
        return self._run([self.program, *arguments], capture)

    def _run(self, command: list[str | Path], capture: bool) -> subprocess.CompletedProcess[str]:
        uid, gid = self.owner
        display = {name: os.environ[name] for name in _DISPLAY_VARIABLES if name in os.environ}
        try:
            return subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=capture,
                errors="replace",
                cwd="/",
                env={"SLURM_CONF": str(self.slurm_conf), "PATH": os.defpath, **display},
                user=uid,
                group=gid,
                extra_groups=os.getgrouplist(self.name, gid),
            )
        except OSError as error:
            raise Error(
                f"the SlurmUser {self.name} cannot run {command[0]}: {error.strerror}. Install "
                "slurm-tpu and its Python where every user may read them, as in /opt/slurm-tpu"
            ) from None
