"""The agent's directories, and how it runs programs, retries and fails."""

from __future__ import annotations

import fcntl
import logging
import os
import subprocess
import time
from pathlib import Path
from typing import Callable, Sequence, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")

RUN_DIR = Path("/run/slurm-tpu")  # in memory: empty at each boot, so the key never meets a disk
LIB_DIR = Path("/var/lib/slurm-tpu")  # for programs, as /run may be mounted noexec


class BootError(Exception):
    """The boot cannot go on. The message is what the admin will read."""


class TransientError(BootError):
    """Another try may work."""


def run(*argv: str, timeout: float = 120, with_stderr: bool = False) -> str:
    """A program's output. Its warnings are left out, as they would be parsed with the rest."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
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
    """Run `task` holding the lock, unless an earlier run of the startup script has left one."""
    with open(lock, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        task()


def last_lines(text: str, count: int = 8) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def retry(attempt: Callable[[], T], pauses: Sequence[float] = (0.5, 1, 2, 4, 8)) -> T:
    for pause in pauses:
        try:
            return attempt()
        except TransientError as error:
            log.warning("%s; trying again in %g s", error, pause)
            time.sleep(pause)
    return attempt()


def write(path: Path, content: bytes, mode: int) -> None:
    """Replaces a file, which is at no moment more open than `mode`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
