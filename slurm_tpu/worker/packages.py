"""The host's packages: installing what its image lacks, and upgrading nothing."""

import logging
import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable

from slurm_tpu.worker.system import BootError, TransientError, retry, run, write

log = logging.getLogger(__name__)

APT_SETTINGS = Path("/etc/apt/apt.conf.d/99zz-slurm-tpu")  # the last that apt reads
UPGRADE_PID = Path("/run/unattended-upgrades.pid")
# Stopping the service ends only its shell script, by its KillMode, and never dpkg.
_UPGRADE_UNITS = ("apt-daily.timer", "apt-daily-upgrade.timer", "apt-daily-upgrade.service")
# After an install, needrestart would restart services that run old libraries, such as containerd.
_APT_ENV = ("DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1")
# An unattended upgrade may hold the lock just after boot.
_APT = ("env", *_APT_ENV, "apt-get", "-qy", "-oDPkg::Lock::Timeout=240")


def stop_upgrades() -> None:
    """Stops the host from upgrading itself, because a restart of Docker loses the running job."""
    _attempt(partial(write, APT_SETTINGS, b'APT::Periodic::Enable "0";\n', 0o644))
    _attempt(partial(run, "systemctl", "stop", "--no-block", *_UPGRADE_UNITS))
    _end_running_upgrade()
    if shutil.which("snap"):
        _attempt(partial(run, "snap", "refresh", "--hold"))


def _attempt(step: Callable[[], object]) -> None:
    try:
        step()
    except (BootError, OSError) as error:
        log.warning("one step of turning upgrades off failed: %s", error)


def _end_running_upgrade() -> None:
    """Asks unattended-upgrade to stop. On SIGTERM it lets dpkg finish its package, and exits."""
    with suppress(OSError, ValueError):  # none is running
        pid = int(UPGRADE_PID.read_text())
        if b"unattended-upgrade" in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGTERM)


def install(package: str) -> None:
    with suppress(BootError):  # one dead source fails the update, but need not fail the install
        run(*_APT, "update")
    try:
        run(*_APT, "install", "--no-install-recommends", package, timeout=360)
    except BootError as error:
        raise BootError(f"the TPU runtime lacks {package}, and apt failed: {error}") from error


def has_docker() -> bool:
    return shutil.which("docker") is not None


def install_docker() -> None:
    try:
        install("docker.io")
    except BootError as error:
        fix = "give hosts a route to Ubuntu's mirrors, or a boot_image that has Docker"
        raise BootError(f"{fix}: {error}") from error


def await_docker() -> None:
    """Waits for dockerd, which starts beside the startup script, or just after its install."""

    def ask() -> None:
        try:
            run("docker", "version", timeout=20)
        except BootError as error:
            raise TransientError(f"Docker does not answer: {error}") from error

    retry(ask, pauses=(0.2, 0.5, 1, 1, 2, 4, 8, 15, 30))
