"""Provides the sandbox's shell, and what `slurm-tpu sandbox` can do from inside it.

The shell has an admin's powers, but runs jobs as an ordinary user.
"""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slurm_tpu.config.load import load_config
from slurm_tpu.errors import UsageError
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.cluster import USER, controller_env, home_of, spawn_slurmctld
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.namespace import (
    CommandRunner,
    require_root,
    wait_for,
    write_file,
)
from slurm_tpu.sandbox.sandbox import Sandbox

_CLOUD_VARIABLE = "SLURM_TPU_SANDBOX"  # set only inside, to the emulator's address
_CONFIG = Path("/etc/slurm/slurm-tpu.yaml")
PREEMPTION_NOTICE = 3

# Runs a job command as the ordinary user. Inside salloc, the caller is that user already.
_AS_USER = f"""\
#!/bin/sh
[ "$(id -u)" = 0 ] || exec "/usr/bin/${{0##*/}}" "$@"
export USER={USER} LOGNAME={USER}
exec setpriv --reuid={USER} --regid={USER} --init-groups "/usr/bin/${{0##*/}}" "$@"
"""

_PID_FILE = Path("/var/spool/slurmctld/pid")
_SLURMCTLD_LOG = Path("/var/log/slurmctld.log")


def run(sandbox: Sandbox, command: Sequence[str]) -> int:
    """Runs the command, or else a shell, in the sandbox. Returns its status as a shell would."""
    wrappers = sandbox.folder / "as-user"
    for name in ("srun", "sbatch", "salloc"):
        write_file(wrappers / name, _AS_USER, 0o755)
    env = {
        "PATH": f"{wrappers}:{sandbox.controller.env['PATH']}",
        "HOME": home_of(USER),
        "TERM": os.environ.get("TERM", "dumb"),
        "PS1": r"sandbox:\w\$ ",
        _CLOUD_VARIABLE: rehearsal.REST_URL,
    }
    argv = sandbox.controller.argv(*(command or ("bash", "--norc")), env=env, cwd=home_of(USER))
    status = subprocess.run(argv).returncode
    return status if status >= 0 else 128 - status


def greeting(sandbox: Sandbox) -> str:
    year, month = sandbox.version
    partition = next((nodeset.name for nodeset in sandbox.config.nodesets), "cpu")
    hints = {
        "sinfo": "the nodes; ~ means asleep",
        f"srun -p {partition} hostname": "wake a slice and run on it",
        "slurm-tpu status": "each slice, in Slurm and in the cloud",
        "slurm-tpu sandbox --help": "cause trouble, or restart slurmctld",
        "ls /etc/slurm /var/log": "the configuration and the logs",
        "exit": "remove it all",
    }
    width = max(map(len, hints))
    return "\n".join(
        (
            f"Slurm {year}.{month:02} with an emulated cloud. Jobs run as {USER}.",
            *(f"  {command:{width}}   {hint}" for command, hint in hints.items()),
        )
    )


def require_outside() -> None:
    if _CLOUD_VARIABLE in os.environ:
        raise UsageError("this is already a sandbox; `exit` leaves it")


def cloud() -> Control:
    """Returns the controls of the emulator of the sandbox that this process is in."""
    _require_inside()
    return Control(os.environ[_CLOUD_VARIABLE])


def empty_zones(zones: Sequence[str]) -> None:
    """Leaves these zones with no free chips. Each must be a zone that a nodeset uses."""
    control, used = cloud(), _zones_in_use()
    if unused := sorted(set(zones) - used):
        raise UsageError(f"no nodeset uses {unused[0]}; they use {', '.join(sorted(used))}")
    for zone in zones:
        control.set_capacity(zone, 0)


def restore_cloud() -> None:
    """Ends the outage and every stockout."""
    control = cloud()
    control.clear_faults()
    for zone in _zones_in_use():
        control.set_capacity(zone, None)


def restart_slurmctld() -> None:
    """Restarts slurmctld, or starts one that has died. The sandbox has no systemd to do it."""
    _require_inside()
    require_root()
    if pid := _slurmctld_pid():
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not Path(f"/proc/{pid}").exists(), "slurmctld to stop")
    spawn_slurmctld(CommandRunner(env=controller_env()), _SLURMCTLD_LOG)


def _require_inside() -> None:
    if _CLOUD_VARIABLE not in os.environ:
        raise UsageError("that works only inside a sandbox; start one with `slurm-tpu sandbox`")


def _zones_in_use() -> set[str]:
    return {zone for nodeset in load_config(_CONFIG).nodesets for zone in nodeset.zones}


def _slurmctld_pid() -> int | None:
    with suppress(OSError, ValueError):
        pid = int(_PID_FILE.read_text())
        if Path(f"/proc/{pid}/comm").read_text() == "slurmctld\n":
            return pid
    return None
