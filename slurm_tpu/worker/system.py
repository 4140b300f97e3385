"""The host's operating system: its programs, files, processes, packages and kernel settings."""

from __future__ import annotations

import fcntl
import ipaddress
import logging
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence, TypeVar

from slurm_tpu.worker import protocol

log = logging.getLogger(__name__)
T = TypeVar("T")

RUN_DIR = Path("/run/slurm-tpu")  # in memory, so it is empty at each boot and no disk has the key
LIB_DIR = Path("/var/lib/slurm-tpu")  # for programs, as /run may be mounted noexec

APT_SETTINGS = Path("/etc/apt/apt.conf.d/99zz-slurm-tpu")  # apt reads this name last
UPGRADE_PID = Path("/run/unattended-upgrades.pid")
# Stopping the service is safe: its KillMode ends only its shell script, and never dpkg.
_UPGRADE_UNITS = ("apt-daily.timer", "apt-daily-upgrade.timer", "apt-daily-upgrade.service")
# After an install, needrestart would restart services that run old libraries, such as containerd.
_APT_ENV = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}
# An unattended upgrade may hold the lock just after boot.
_APT = ("apt-get", "-qy", "-oDPkg::Lock::Timeout=240")
_APT_PAUSES = (2, 4, 8, 16, 30, 60)  # seconds

HUGE_PAGES_SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_BEFORE_V5E = ("v2", "v3", "v4")


class BootError(Exception):
    """Reports why the boot cannot go on, in a message for the admin."""


class TransientError(BootError):
    """Reports a failure that another try may not meet."""


@dataclass(frozen=True)
class Process:
    name: str
    parent: int
    caught: int  # a bit for each signal that it has a handler for
    uid: int = 0

    @property
    def is_slurmstepd(self) -> bool:
        return self.uid == 0 and self.name.startswith("slurmstepd")


def run(
    *argv: str,
    timeout: float = 120,
    with_stderr: bool = False,
    env: Mapping[str, str] | None = None,
) -> str:
    """Runs a program and returns its output. Raises BootError if the program fails.

    Standard error is left out unless it is asked for, because callers parse the output.
    """
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env={**os.environ, **(env or {})},
        )
    except OSError as error:
        raise BootError(f"cannot run {argv[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise TransientError(f"{argv[0]} did not finish in {timeout:g} s") from error
    if done.returncode:
        said = done.stdout + (done.stderr or "")
        raise BootError(last_lines(said) or f"{argv[0]} exited with {done.returncode}")
    return done.stdout


def run_alone(lock: Path, task: Callable[[], None]) -> None:
    """Runs `task` under the lock, or does nothing if another process holds the lock.

    The startup script may run again while the tasks that it started earlier are still running.
    """
    with open(lock, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        task()


def last_lines(text: str, count: int = 8) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def retry(attempt: Callable[[], T], pauses: Sequence[float] = (0.5, 1, 2, 4, 8)) -> T:
    """Returns the result of `attempt`, and tries again after each pause on a TransientError."""
    for pause in pauses:
        try:
            return attempt()
        except TransientError as error:
            log.warning("%s; trying again in %g s", error, pause)
            time.sleep(pause)
    return attempt()


def write(path: Path, content: bytes, mode: int) -> None:
    """Replaces a file. The new file never has more permissions than `mode`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


@contextmanager
def open_folder(folder: Path, follow: bool = False) -> Iterator[Path]:
    """Opens a folder, and yields a path that leads to it whatever is renamed meanwhile."""
    number = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW))
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{number}")
    finally:
        os.close(number)


def resolve(name: str) -> str:
    """Returns the address of `name` that another machine could reach, or "" if it has none.

    An IPv4 address is preferred, because that is Slurm's default.
    """
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    addresses = (ipaddress.ip_address(str(answer[4][0]).partition("%")[0]) for answer in answers)
    usable = [each for each in addresses if not (each.is_loopback or each.is_link_local)]
    return str(min(usable, key=lambda each: (each.version, each))) if usable else ""


def is_within(path: str, folder: str) -> bool:
    return Path(folder) in (Path(path), *Path(path).parents)


def read_processes() -> dict[int, Process]:
    """Returns the host's live processes by pid.

    It reads /proc and does not ask Docker, which may not answer while the VM shuts down.
    """
    table = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just exited
            lines = (path / "status").read_bytes().decode(errors="replace").split("\n")
            status = {key: value.strip() for key, _, value in (x.partition(":") for x in lines)}
            if status["State"].startswith("Z") and status["Threads"] == "1":
                continue
            caught, uid = int(status["SigCgt"], 16), int(status["Uid"].split()[0])
            table[int(path.name)] = Process(status["Name"], int(status["PPid"]), caught, uid)
    return table


def ancestors(table: dict[int, Process], pid: int) -> Iterator[int]:
    while (pid := table[pid].parent) in table:
        yield pid


def is_in_container(private: Path, pid: int) -> bool:
    """Returns whether a process is in the slurmd container, which alone mounts `private`."""
    try:
        return private.samefile(f"/proc/{pid}/root{protocol.PRIVATE}")
    except OSError:
        return False


def stop_upgrades() -> None:
    """Stops the host from upgrading itself, because a restart of Docker loses the running job."""
    _try_to_stop_upgrades(partial(write, APT_SETTINGS, b'APT::Periodic::Enable "0";\n', 0o644))
    _try_to_stop_upgrades(partial(run, "systemctl", "stop", "--no-block", *_UPGRADE_UNITS))
    _end_running_upgrade()
    if shutil.which("snap"):
        _try_to_stop_upgrades(partial(run, "snap", "refresh", "--hold"))


def install_package(package: str) -> None:
    """Updates apt's lists and installs a package, and repeats both for a while if that fails.

    An update waits for no lock, so it fails at once beside another, as is common just after boot.
    """
    last_start = time.monotonic() + sum(_APT_PAUSES)  # with no route, one try takes this long

    def attempt() -> None:
        with suppress(BootError):  # one dead source fails the update, but need not fail the install
            run(*_APT, "update", env=_APT_ENV)
        try:
            run(*_APT, "install", "--no-install-recommends", package, timeout=360, env=_APT_ENV)
        except BootError as error:
            kind = TransientError if time.monotonic() < last_start else BootError
            raise kind(f"the TPU runtime lacks {package}, and apt failed: {error}") from error

    retry(attempt, _APT_PAUSES)


def turn_on_huge_pages(accelerator_type: str) -> None:
    """Turns on transparent huge pages for v5e and later, and only logs a failure.

    The TPU runtime works without them, but it starts and stops slowly on those chips.
    """
    if accelerator_type.partition("-")[0] in _BEFORE_V5E:
        return
    try:
        HUGE_PAGES_SWITCH.write_text("always\n")
    except OSError as error:
        log.warning("cannot turn transparent huge pages on: %s", error)


def _try_to_stop_upgrades(step: Callable[[], object]) -> None:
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
