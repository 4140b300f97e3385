"""Reads a power-save program's resume file, and hands the site's own nodes to its own program."""

import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_site_conf

log = logging.getLogger(__name__)

_RESUME_FILE = "SLURM_RESUME_FILE"
# The site's program may be ours under another name, or call ours.
_HANDED_ON = "SLURM_TPU_HANDED_ON"
_KEYS = {
    Program.RESUME: "ResumeProgram",
    Program.SUSPEND: "SuspendProgram",
    Program.RESUME_FAIL: "ResumeFailProgram",
}


class _ResumedJob(msgspec.Struct):
    job_id: int
    nodes: str = ""  # before 23.02
    nodes_resume: str = ""


class _ResumeFile(msgspec.Struct):
    jobs: list[_ResumedJob] = []


def read_resume_file() -> bytes:
    """Returns the content of SLURM_RESUME_FILE, or nothing if it cannot be read.

    Call this first: once the program exits, the file is gone or belongs to another call.
    """
    try:
        with open(os.environ.get(_RESUME_FILE, os.devnull), "rb") as file:
            return file.read()
    except OSError:
        return b""


def jobs_by_host(resume_file: bytes) -> dict[str, int]:
    """Returns each node's job id. The ids are only logged, so a bad file counts as no jobs."""
    try:
        jobs = msgspec.json.decode(resume_file.rstrip(b"\0"), type=_ResumeFile).jobs
        return {
            h: job.job_id for job in jobs for h in hostlist.expand(job.nodes_resume or job.nodes)
        }
    except (msgspec.DecodeError, UnicodeDecodeError, hostlist.HostlistError):
        return {}


def site_program(program: Program) -> str | None:
    """Returns the site's own program, which slurm.conf names before our Include overrides it."""
    if _HANDED_ON in os.environ:
        return None
    try:
        path = read_site_conf(find_slurm_conf()).get(_KEYS[program])
    except UsageError as error:
        log.warning("cannot look for the site's own %s: %s", _KEYS[program], error)
        return None
    ours = os.path.basename(path or "") == f"slurm-tpu-{program.value}"
    return None if ours else path


@contextmanager
def handing_on(program: Program, names: Sequence[str], resume_file: bytes) -> Iterator[None]:
    """Runs the site's program on the nodes that are not ours, while the `with` block runs."""
    path = site_program(program) if names else None
    if not path:
        if names:
            log.warning("ignoring nodes that are not ours: %s", hostlist.fold(names))
        yield
        return
    with open(os.memfd_create("resume"), "wb", buffering=0) as copy:
        environment = {**os.environ, _HANDED_ON: "1"}
        if resume_file:
            copy.write(resume_file)
            environment[_RESUME_FILE] = f"/proc/{os.getpid()}/fd/{copy.fileno()}"
        child = _start([path, hostlist.fold(names)], environment)
        try:
            yield
        finally:
            if child and child.wait():
                log.warning("%s exited with status %d", path, child.returncode)


def _start(command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes] | None":
    log.info("handing %s to %s", command[1], command[0])
    try:
        return subprocess.Popen(command, env=environment)
    except OSError as error:
        log.error("cannot run %s: %s", command[0], error.strerror)
        return None
