"""A site that confines its jobs with cgroups, and its nodesets."""

from slurm_tpu.sandbox.cluster import BASE_CONF
from slurm_tpu.sandbox.images import REGISTRY
from slurm_tpu.sandbox.site import CPU_ADDRESS, CPU_NODE
from tests.support import scenes
from tests.support.scenes import nodeset
from tests.virtual_machines.machines import COMPUTE_CPUS, CPUS

MEMORY_MB = 1500  # what a host declares
OTHER_USER = "slurm"

# Unlike the sandbox's own site, it has slurmd measure each host. Emulated hosts answer slowly.
_SLURM_CONF = f"""\
{BASE_CONF.replace("proctrack/pgid", "proctrack/cgroup").replace("TaskPlugin=task/none", "")}
TaskPlugin=task/cgroup,task/affinity
JobAcctGatherType=jobacct_gather/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
PrologFlags=Contain
Prolog=/etc/slurm/prolog
AuthInfo=cred_expire=60
MessageTimeout=30
NodeName={CPU_NODE} NodeAddr={CPU_ADDRESS} CPUs=1 RealMemory=1000
PartitionName=cpu Nodes={CPU_NODE} DefMemPerCPU=100 Default=YES
"""
FILES = {
    "slurm.conf": _SLURM_CONF,
    "cgroup.conf": "".join(
        f"Constrain{each}=yes\n" for each in ("Cores", "Devices", "RAMSpace", "SwapSpace")
    ),
    "prolog": "#!/bin/sh\necho $SLURM_JOB_ID >/var/log/last-job\n",
}
_SIZE = {"node_conf": {"CPUs": CPUS, "RealMemory": MEMORY_MB}}
_COMPUTE = {"api": "compute", "node_conf": {"CPUs": COMPUTE_CPUS, "RealMemory": MEMORY_MB}}
_JOB_IMAGES = {"job_images": [f"{REGISTRY}/team/"]}
_DISK = {"name": "scratch", "mount": "/scratch", "format": True}
_NFS_3 = {
    "server_ip": "$controller",
    "remote_mount": "/home",
    "local_mount": "/nfs3",
    "mount_options": "vers=3",
}
_MISSING_EXPORT = {"server_ip": "$controller", "remote_mount": "/dta", "local_mount": "/data"}
_SPOT = {"spot": True, "preemption_signal": "USR1"}

CONFIG = scenes.config(
    nodeset("solo", "v6e-4", data_disks=[_DISK], preserve_tpu=True, **_JOB_IMAGES, **_SIZE),
    nodeset("unprivileged", "v6e-4", container={"privileged": False}, **_JOB_IMAGES, **_SIZE),
    nodeset("pair", "v5p-16", network_storage=[_NFS_3], **_SPOT, **_COMPUTE),
    nodeset("misspelt", "v6e-4", network_storage=[_MISSING_EXPORT], **_SIZE),
    nodeset("late", "v6e-4", timeouts={"resume_timeout": 20}, **_COMPUTE),
    timeouts={"resume_timeout": 1200},
)
