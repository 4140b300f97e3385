"""What an admin does: each form of reboot, drains, pauses and reservations; and a long queue."""

import re
import time

from slurm_tpu.sandbox.namespace import wait_for
from tests.soak import config, site, workload
from tests.soak.faults.strike import NoTarget

_REASON = "reason=maintenance"


def reboot(strike):
    _reboot(strike)


def reboot_asap(strike):
    _reboot(strike, "ASAP")


def reboot_resume(strike):
    _reboot(strike, "ASAP", "nextstate=RESUME")


def reboot_down(strike):
    """The admin returns the nodes afterwards, and withdraws a reboot that has not begun."""
    nodes = _reboot(strike, "nextstate=DOWN", _REASON)
    strike.last(40, 60)
    strike.cluster.slurm("scontrol", "cancel_reboot", nodes)
    _resume(strike, nodes)


def drain(strike):
    nodes = _some_nodes(strike, strike.rng.choice(list(config.all_slices())))
    strike.note(f"state=drain on {nodes}")
    _update(strike, nodes, "state=drain", _REASON)
    strike.last()
    _resume(strike, nodes)


def pause(strike):
    """Either command may fail, on a broken config or with slurmctld down."""
    nodeset = strike.rng.choice(config.NODESETS)
    strike.note(f"slurm-tpu pause {nodeset}")
    strike.cluster.run("slurm-tpu", "pause", nodeset, check=False)
    strike.last()

    def unpause():
        return strike.cluster.run("slurm-tpu", "unpause", nodeset, check=False).stdout

    wait_for(unpause, f"{nodeset} to be unpaused", 300)
    strike.note(f"slurm-tpu unpause {nodeset}")


def reservation(strike):
    """It has begun, or begins too soon for a job of ten minutes."""
    nodes = _some_nodes(strike, strike.rng.choice(list(config.all_slices())))
    name = f"reservationname=soak{strike.rng.randrange(10**9)}"
    when = f"start=now+{strike.rng.choice([0, 300])}", "duration=10", "flags=maint,ignore_jobs"
    strike.note(f"{name} on {nodes}")
    create = "scontrol", "create", "reservation", name, f"nodes={nodes}", "users=root"
    if strike.cluster.slurm(*create, *when) is None:
        raise NoTarget
    strike.last(30, 60)
    strike.cluster.slurm("scontrol", "delete", name)


def long_queue(strike):
    """More jobs wait for the pool than Slurm looks at by default, and a CPU job follows."""
    strike.note("150 more jobs for the pool")
    site.queue_others(strike.cluster, 150)
    workload.on_cpus(strike.jobs, strike.rng)
    strike.last(30, 45)
    site.cancel_others(strike.cluster)


def _reboot(strike, *options):
    nodes = _some_nodes(strike, strike.choose(lambda: strike.ready_tpus(config.all_slices())))
    strike.note(f"scontrol reboot {' '.join((*options, nodes))}")
    if strike.cluster.slurm("scontrol", "reboot", *options, nodes) is None:
        raise NoTarget
    return nodes


def _some_nodes(strike, tpu):
    """The whole slice, or its last host."""
    nodes = config.all_slices()[tpu]
    return strike.rng.choice([",".join(nodes), nodes[-1]])


def _resume(strike, nodes):
    """Drains first: Slurm drops a drain at power-down, and then refuses state=resume.

    The admin looks again until the Reason is gone, as docs/operating.md advises.
    """

    def drain_and_resume():
        drained = _update(strike, nodes, "state=drain", _REASON)
        time.sleep(2)
        return drained and _update(strike, nodes, "state=resume")

    def is_lifted():
        time.sleep(2)
        shown = strike.cluster.slurm("sinfo", "-hN", f"-n{nodes}", "-OStateComplete:|,Reason:")
        if re.search(r"\b(drain|down)\b.*\|maintenance", shown or ""):
            wait_for(drain_and_resume, f"Slurm to resume {nodes}")
        return shown and "|maintenance" not in shown

    wait_for(drain_and_resume, f"Slurm to resume {nodes}")
    strike.note(f"state=resume on {nodes}")
    wait_for(is_lifted, f"the Reason of {nodes} to go", 300)


def _update(strike, nodes, *settings):
    return strike.cluster.slurm("scontrol", "update", f"nodename={nodes}", *settings) is not None
