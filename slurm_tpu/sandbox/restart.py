"""Restarting slurmctld from the sandbox's shell, where there is no systemd to ask."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from slurm_tpu.sandbox.cluster import controller_env
from slurm_tpu.sandbox.namespace import CommandRunner, await_daemon, wait_for

_PID_FILE = Path("/var/spool/slurmctld/pid")
_LOG = Path("/var/log/slurmctld.log")


def restart_slurmctld() -> None:
    """Restart slurmctld, or start one that died. If it fails, raise with the end of its log."""
    if pid := _running():
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not Path(f"/proc/{pid}").exists(), "slurmctld to stop")
    here = CommandRunner(env=controller_env())
    daemon = here.spawn("slurmctld", "-D", user="slurm", log=_LOG)

    def answers() -> bool:
        listens = here.run("ss", "-Hltn", "sport = :6817").stdout
        return bool(listens) and not here.run("squeue", check=False).returncode

    await_daemon(daemon, answers, _LOG)


def _running() -> int | None:
    with suppress(OSError, ValueError):
        pid = int(_PID_FILE.read_text())
        if Path(f"/proc/{pid}/comm").read_text() == "slurmctld\n":
            return pid
    return None
