"""The steps that several rows share."""

import time

from bench import clocks
from bench.footprint import resume_processes
from bench.rig import Rig
from slurm_tpu.errors import Error
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.sandbox.site import CPU_NODE

PATIENCE = 300  # seconds beyond what a step should take
_STARTING = 20


def call_resume(rig: Rig, slices: range) -> float:
    """Has slurmctld start its ResumeProgram once, and returns when it did."""
    before = len(rig.slurm_log.catch_up().resume_calls)
    rig.power("up", slices)
    return wait_for(lambda: rig.slurm_log.catch_up().resume_calls[before:], "the resume call")[0]


def await_ready(rig: Rig, expected: float) -> dict[str, float]:
    """When each TPU turned READY. `expected` is about how many seconds that takes."""
    ready: dict[str, float] = {}

    def all_ready() -> bool:
        running = _resume_may_run(rig)
        ready.update(clocks.entered(rig.cloud, "READY", since=max(ready.values(), default=0)))
        if len(ready) < len(rig.slices) and not running:
            raise Error(f"the resume process ended early: {_last_words(rig)}")
        return len(ready) == len(rig.slices)

    wait_for(all_ready, "every TPU to be READY", 2 * expected + PATIENCE)
    return ready


def await_addresses(rig: Rig, ready: dict[str, float]) -> dict[str, float]:
    """When Slurm got each node's address. It is asked only once its log says that all are in."""
    planned, log = rig.planned_addresses(), rig.slurm_log

    def all_in() -> bool:
        updated = log.catch_up().updated
        logged = all(updated.get(tpu, 0) > at for tpu, at in ready.items())
        return logged and rig.node_field("NodeAddr") == planned

    wait_for(all_in, "Slurm to have every address", PATIENCE)
    return dict(log.catch_up().updated)


def _resume_may_run(rig: Rig) -> bool:
    """A process that is still starting, or detaching, can slip through a look at /proc."""
    calls = rig.slurm_log.catch_up().resume_calls
    return not calls or time.time() < calls[-1] + _STARTING or bool(resume_processes(rig))


def _last_words(rig: Rig) -> str:
    logs = sorted((rig.log / "slurm-tpu").glob("*.log"))
    return "".join(log.read_text() for log in logs)[-300:]


def boot(rig: Rig, after: float = 0) -> float:
    """Gives each host a bare slurmd, `after` seconds late. Returns when the last registered."""
    await_addresses(rig, await_ready(rig, 0))
    time.sleep(after)
    hosts, log = rig.planned_addresses(), rig.slurm_log
    for name, address in hosts.items():
        rig.start_slurmd(name, "-b", address=address)
    wait_for(lambda: hosts.keys() <= log.catch_up().registered.keys(), "slurmd to register")
    return max(log.registered[name] for name in hosts)


def await_end_of_resume(rig: Rig) -> None:
    """Or it would do the work of the program that a row is about."""
    wait_for(lambda: not resume_processes(rig), "the resume process to end")


def time_an_update(rig: Rig) -> float:
    """The least that it takes to tell Slurm anything."""
    return time_command(rig, "scontrol", "update", f"nodename={CPU_NODE}", "comment=timed")


def time_command(rig: Rig, *command: str) -> float:
    """Wall time as the `slurm` user, without the cost of entering the namespace."""
    timer = 'TIMEFORMAT=%R; time "$@" >/dev/null'
    return float(rig.run("bash", "-c", timer, "bash", *command, user="slurm").stderr.split()[-1])
