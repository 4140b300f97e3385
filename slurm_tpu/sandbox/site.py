"""Provides the site's own cluster: a CPU node, and Slurm files that slurm-tpu must keep working."""

from slurm_tpu.sandbox.cluster import BASE_CONF

CPU_NODE = "cpu0"
CPU_ADDRESS = "10.0.0.2"
POWER_LOG = "/var/log/site/power.log"
SLURM_AUTH = "AuthType=auth/slurm\nCredType=cred/slurm\n"

_SLURM_CONF = f"""\
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
TopologyPlugin=topology/tree
JobSubmitPlugins=lua
ResumeProgram=/etc/slurm/site-resume
SuspendProgram=/etc/slurm/site-suspend
ResumeFailProgram=/etc/slurm/site-resume-fail

# Every host is this one machine, and nobody wants to wait minutes for a requeue.
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0

NodeName={CPU_NODE} NodeAddr={CPU_ADDRESS} CPUs=2 RealMemory=1000
PartitionName=cpu Nodes={CPU_NODE} DefMemPerCPU=100 Default=YES
"""

_JOB_SUBMIT = """\
function slurm_job_submit(job, partitions, uid)
  job.comment = job.comment or "seen by the site"
  return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
  return slurm.SUCCESS
end
"""


def site_files(cluster_name: str, more_conf: str) -> dict[str, str]:
    base = BASE_CONF.replace("ClusterName=lab", f"ClusterName={cluster_name}")
    return {
        "slurm.conf": f"{base}\n{_SLURM_CONF}{more_conf}\n",
        "topology.conf": f"SwitchName=rack Nodes={CPU_NODE}\n",
        "job_submit.lua": _JOB_SUBMIT,
        **{
            f"site-{action}": f'#!/bin/sh\necho "{action} $1" >>{POWER_LOG}\n'
            for action in ("resume", "suspend", "resume-fail")
        },
    }
