"""What a person gets in the sandbox: the admin's powers, with jobs run as an ordinary user."""

import os
from collections.abc import Sequence
from pathlib import Path

from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.cluster import USER, home_of
from slurm_tpu.sandbox.namespace import write_file
from slurm_tpu.sandbox.sandbox import Sandbox

CLOUD_VARIABLE = "SLURM_TPU_SANDBOX"  # set only inside, to the emulator's address
CONFIG = Path("/etc/slurm/slurm-tpu.yaml")
PREEMPTION_NOTICE = 3

# Inside salloc, the caller is that user already.
_AS_USER = f"""\
#!/bin/sh
[ "$(id -u)" = 0 ] || exec "/usr/bin/${{0##*/}}" "$@"
export USER={USER} LOGNAME={USER}
exec setpriv --reuid={USER} --regid={USER} --init-groups "/usr/bin/${{0##*/}}" "$@"
"""


def command_line(sandbox: Sandbox, command: Sequence[str]) -> list[str]:
    wrappers = sandbox.folder / "as-user"
    for name in ("srun", "sbatch", "salloc"):
        write_file(wrappers / name, _AS_USER, 0o755)
    env = {
        "PATH": f"{wrappers}:{sandbox.controller.env['PATH']}",
        "HOME": home_of(USER),
        "TERM": os.environ.get("TERM", "dumb"),
        "PS1": r"sandbox:\w\$ ",
        CLOUD_VARIABLE: rehearsal.REST_URL,
    }
    return sandbox.controller.argv(*(command or ("bash", "--norc")), env=env, cwd=home_of(USER))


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
