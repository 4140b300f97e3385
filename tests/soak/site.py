"""The site's own part of the cluster, its own jobs, and the check that ours do not delay them."""

import re
from datetime import datetime

from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.slurm.version import RECLAIMS_LICENSES
from tests.soak import config

CPU_NODE, CPU_ADDRESS = "cpu0", "10.0.0.2"
CPU, URGENT, LICENSE = "cpu", "urgent", "matlab"
OTHERS = "others"  # the name of the small jobs that only fill the queue

# Slurm takes up to 3 s to look at a new batch job, and up to 60 s if it looks at too few.
_PROMPTLY = 20
_PREEMPTED = re.compile(r"^\[(\S+)\] preempted JobId=(\d+)", re.MULTILINE)


def slurm_conf(version):
    return f"""
NodeName={CPU_NODE} NodeAddr={CPU_ADDRESS} CPUs=64 RealMemory=64000
PartitionName={CPU} Nodes={CPU_NODE} DefMemPerCPU=100
PartitionName={URGENT} Nodes=lab-{config.SMALL}-[0-2] OverSubscribe=EXCLUSIVE PriorityTier=5
Licenses={LICENSE}:1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{"PreemptParameters=reclaim_licenses" if version >= RECLAIMS_LICENSES else ""}
"""


def queue_others(cluster, count):
    """Small jobs for the pool, of one chip or one host, whose ends do not coincide."""
    size = "--gres=tpu:$((RANDOM % 2 * 3 + 1))"
    submit = (
        f"sbatch -J{OTHERS} -p{config.SMALL} {size} -o/dev/null --wrap 'sleep $((9 + $$ % 13))'"
    )
    cluster.slurm("bash", "-c", f"for _ in $(seq {count}); do {submit}; done", user=USER)


def keep_others_waiting(cluster):
    waiting = cluster.slurm("squeue", "-h", "-tPD", f"-n{OTHERS}")
    if waiting is not None and len(waiting.splitlines()) < 2:
        queue_others(cluster, 2)


def cancel_others(cluster):
    cluster.slurm("scancel", f"--name={OTHERS}", user=USER)


def preemptions(cluster, jobs):
    """When Slurm preempted each submission, by name."""
    names = {job.leader: job.name for job in jobs.listed()}
    found = _PREEMPTED.findall((cluster.log / "slurm/slurmctld.log").read_text(errors="replace"))
    return [(names.get(job), datetime.fromisoformat(at).timestamp()) for at, job in found]


def delayed_jobs(submissions, runs, outages):
    """The site's node always has room, so its jobs start at once unless slurmctld was down."""
    waits = ((run, submissions[run.name].at) for run in runs if run.name.startswith(f"{CPU}-"))
    return [
        f"{run.name} waited {run.start - at:.0f} s beside the site's idle node"
        for run, at in waits
        if run.start > at + _PROMPTLY
        and not any(down < run.start and at < up + _PROMPTLY for down, up in outages)
    ]
