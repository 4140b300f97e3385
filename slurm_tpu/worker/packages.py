"""Installing what the host's image lacks."""

import shutil
from contextlib import suppress

from slurm_tpu.worker.system import BootError, TransientError, retry, run

# Unattended upgrades often hold the lock just after boot.
_APT = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qy", "-oDPkg::Lock::Timeout=240")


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
