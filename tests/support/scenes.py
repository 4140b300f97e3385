"""Words for end-to-end tests: configs for a sandbox, and what its users do and see."""

import re
import subprocess
from contextlib import contextmanager

from slurm_tpu.config import accelerators
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.namespace import wait_for

ZONE = "us-east5-b"
PATIENCE = 150  # seconds; long, as many clusters may share two cores


def nodeset(name, node_type="v6e-8", slices=1, **keys):
    """v6e-8 has one host, v5p-16 two and v6e-16 four."""
    return {
        "nodeset_name": name,
        "zone": ZONE,
        "node_type": node_type,
        "node_count_dynamic_max": slices * accelerators.find(node_type).hosts,
        "docker_image": WORKER_IMAGE,
        **keys,
    }


def config(*nodesets, **keys):
    """Of the cluster `lab` in the project `sandbox`. Idle slices stay up unless timeouts say so."""
    timeouts = {"suspend_time": 3600, "resume_timeout": 300, **keys.pop("timeouts", {})}
    return rehearsal.DEFAULT | {"nodesets": list(nodesets), "timeouts": timeouts, **keys}


def until(probe, what):
    return wait_for(probe, what, PATIENCE)


def srun(sandbox, *arguments, check=True):
    return sandbox.run("srun", *arguments, user=USER, check=check, timeout=PATIENCE)


def start_srun(sandbox, *arguments):
    """For jobs that boot side by side. `communicate()` gives their output and errors."""
    return subprocess.Popen(
        sandbox.argv("srun", *arguments, user=USER),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def sbatch(sandbox, script, *options):
    """The job's id."""
    submitted = sandbox.run(
        "sbatch", "--parsable", *options, user=USER, stdin=f"#!/bin/sh\n{script}\n"
    )
    return submitted.stdout.strip()


def job_field(sandbox, job, field):
    """By the names of squeue's --Format."""
    return sandbox.run("squeue", "-h", "-tall", f"-j{job}", f"-O{field}:").stdout.strip()


def job_output(sandbox, job):
    path = sandbox.home / USER / f"slurm-{job}.out"
    return path.read_text() if path.exists() else ""


def await_job(sandbox, job, state="COMPLETED"):
    until(lambda: job_field(sandbox, job, "State") == state, f"job {job} to be {state}")


def node_field(sandbox, nodes, field):
    """One value a node, by the names of sinfo's --Format."""
    return sandbox.run("sinfo", "-ahN", f"-n{nodes}", f"-O{field}:").stdout.splitlines()


def asleep(sandbox, nodes):
    """Powered down, and free to be woken."""
    return set(node_field(sandbox, nodes, "StateCompact")) == {"idle~"}


def programs(sandbox):
    """The process id of each resume and suspend that is still at work."""
    listing = sandbox.run("ps", "-u", "slurm", "-ww", "-o", "pid=,args=").stdout.splitlines()
    return [line.split()[0] for line in listing if re.search("resume|suspend", line)]


def await_programs(sandbox):
    until(lambda: not programs(sandbox), "resume and suspend to end")


def tpus(sandbox, nodeset_name):
    """The state of each of a nodeset's TPUs, by name, as the cloud has it."""
    return {
        tpu["name"]: tpu["state"]
        for tpu in sandbox.cloud.tpus()
        if tpu["name"].startswith(f"lab-{nodeset_name}-")
    }


def history(sandbox, tpu):
    """Every state that a TPU of this name has had."""
    return [
        change["state"]
        for change in sandbox.cloud.transitions()
        if change["kind"] == "node" and change["name"] == tpu
    ]


def settled_history(sandbox, tpu):
    """Its history once it is made: its hosts may run a whole job while it is still CREATING."""
    until(lambda: history(sandbox, tpu)[-1] not in ("CREATING", "STARTING"), f"{tpu} to be made")
    return history(sandbox, tpu)


@contextmanager
def stuck_creates(sandbox):
    """A TPU that is asked for meanwhile boots no host until the end, however slow the test is."""
    for method in ("CreateNode", "CreateInstance"):
        sandbox.cloud.inject("stuck", method, times=None)
    try:
        yield
    finally:
        sandbox.cloud.clear_faults()
