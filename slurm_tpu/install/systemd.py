"""Asks systemd about services, and has it start and stop them."""

import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.errors import Error
from slurm_tpu.words import printable

UNIT_FOLDER = Path("/etc/systemd/system")
_BOOTED = Path("/run/systemd/system")  # systemd's documented sign that it runs this machine
_PROPERTIES = "ActiveState,UnitFileState,ExecMainStartTimestampMonotonic,ExecStart"


@dataclass(frozen=True)
class Service:
    """What systemd knows of a service. The default is one that it does not have."""

    active: bool = False
    enabled: bool = False
    failed: bool = False
    started_at: float = 0
    command: str = ""

    def predates(self, paths: Iterable[Path]) -> bool:
        """Returns whether any of those files has been changed since the service started."""
        return any(path.stat().st_ctime > self.started_at for path in paths if path.exists())


def is_running() -> bool:
    return _BOOTED.is_dir()


def show(name: str) -> Service:
    if not is_running():
        return Service()
    lines = systemctl("show", f"--property={_PROPERTIES}", name).splitlines()
    values = {key: value for key, _, value in (line.partition("=") for line in lines)}
    since_boot = int(values.get("ExecMainStartTimestampMonotonic", 0)) / 1e6
    return Service(
        active=values["ActiveState"] in ("active", "reloading"),
        enabled=values.get("UnitFileState") == "enabled",
        failed=values["ActiveState"] == "failed",
        started_at=time.time() - time.monotonic() + since_boot,
        command=values.get("ExecStart", ""),
    )


def restart(name: str) -> None:
    """Restarts a service, even one that has failed too often for systemd to try it again."""
    if show(name).failed:
        systemctl("reset-failed", name)
    systemctl("restart", name)


def systemctl(*arguments: str) -> str:
    """Runs systemctl in a session of its own, where a Ctrl-C cannot stop it half way."""
    command = ["systemctl", *arguments]
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        start_new_session=True,
    )
    if done.returncode:
        raise Error(f"`{' '.join(command)}` failed: {printable(done.stderr, 300)}")
    return done.stdout
