"""Small sites, each in a style that real ones have.

Each has the node cpu0 in a partition `cpu`, which the sandbox waits for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

SINGLE_HOST, TWO_HOSTS = "v6e-8", "v5p-16"


@dataclass(frozen=True)
class Style:
    slurm_conf: str
    jobs: Mapping[str, str]  # a user's command, and the words that it prints, sorted
    node_type: str = SINGLE_HOST
    files: Mapping[str, str] = field(default_factory=dict)
    since: Mapping[tuple[int, int], str] = field(default_factory=dict)  # lines for newer Slurms
    nodes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # more, with slurmd options
    tpu_options: tuple[str, ...] = ()  # what the site's policy asks of any job
    prefers_slurm_auth: bool = False  # over munge, where Slurm has it
    warnings: tuple[str, ...] = ()  # a part of each that `render` gives


CPU0 = "NodeName=cpu0 NodeAddr=10.0.0.2 CPUs=2 RealMemory=1000"
CPU1 = "NodeName=cpu1 NodeAddr=10.0.0.3 CPUs=2 RealMemory=1000"
BOTH = "printenv SLURMD_NODENAME"
DYNAMIC = ("-Z", "--conf", "CPUs=1 RealMemory=100 Feature=joined")

STYLES = {
    "workstation": Style(
        f"""
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES MaxTime=INFINITE State=UP
        """,
        jobs={"srun hostname": "cpu0"},
        node_type=TWO_HOSTS,
    ),
    "gpu_cluster": Style(
        f"""
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core_Memory
        GresTypes=gpu
        DefMemPerCPU=100
        NodeName=DEFAULT Gres=gpu:a100:1
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES DefCpuPerGPU=1
        """,
        files={
            "gres.conf": "AutoDetect=nvml\n"
            "NodeName=cpu0 AutoDetect=off Name=gpu Type=a100 File=/dev/full\n"
        },
        jobs={"srun --gpus=a100:1 printenv CUDA_VISIBLE_DEVICES": "0"},
        tpu_options=("--gres=tpu:8",),
    ),
    "dynamic_nodes": Style(
        f"""
        SelectType=select/cons_tres
        MaxNodeCount=3
        TreeWidth=65533
        {CPU0}
        NodeSet=joined Feature=joined
        PartitionName=cpu Nodes=cpu0 Default=YES
        PartitionName=joined Nodes=joined
        """,
        nodes={"dyn0": DYNAMIC, "dyn1": DYNAMIC},
        jobs={f"srun -p joined -N2 {BOTH}": "dyn0 dyn1"},
        node_type=TWO_HOSTS,
    ),
    "old_university": Style(
        f"""
        SchedulerType=sched/builtin
        SelectType=select/linear
        ReturnToService=1
        SwitchType=switch/none
        {CPU0}
        {CPU1}
        PartitionName=cpu Nodes=ALL Default=YES Shared=EXCLUSIVE MaxTime=2-0
        """,
        nodes={"cpu1": ()},
        jobs={f"srun -N2 {BOTH}": "cpu0 cpu1"},
        warnings=("cpu takes in TPU nodes",),
    ),
    "cloud_autoscaler": Style(
        f"""
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmctldParameters=idle_on_node_suspend,power_save_interval=30
        ResumeProgram=/bin/true
        SuspendProgram=/bin/true
        SuspendTime=3600
        SuspendExcNodes=cpu0
        ResumeRate=100
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES
        Include /etc/slurm/generated/queues.conf
        """,
        files={"generated/queues.conf": f"{CPU1} State=CLOUD\nPartitionName=burst Nodes=cpu1\n"},
        since={(23, 2): "SuspendExcStates=CLOUD"},
        nodes={"cpu1": ("-b",)},
        jobs={"srun -p burst hostname": "cpu1"},
    ),
    "fat_tree": Style(
        f"""
        SelectType=select/cons_tres
        TopologyPlugin=topology/tree
        {CPU0}
        {CPU1}
        PartitionName=cpu Nodes=cpu[0-1] Default=YES
        """,
        files={
            "topology.conf": "SwitchName=a Nodes=cpu0\nSwitchName=b Nodes=cpu1\n"
            "SwitchName=spine Switches=a,b\n"
        },
        nodes={"cpu1": ()},
        jobs={"srun -N2 printenv SLURM_TOPOLOGY_ADDR": "spine.a.cpu0 spine.b.cpu1"},
    ),
    "optional_topology": Style(
        f"""
        SelectType=select/cons_tres
        TopologyPlugin=topology/tree
        TopologyParam=TopoOptional
        {CPU0}
        {CPU1}
        PartitionName=cpu Nodes=cpu[0-1] Default=YES
        """,
        files={"topology.conf": "SwitchName=a Nodes=cpu0\nSwitchName=b Nodes=cpu1\n"},
        nodes={"cpu1": ()},
        jobs={f"srun -N2 {BOTH}": "cpu0 cpu1"},
        node_type=TWO_HOSTS,
    ),
    "scripted": Style(
        f"""
        SelectType=select/cons_tres
        JobSubmitPlugins=lua
        Prolog=/etc/slurm/prolog.sh
        TaskProlog=/etc/slurm/task.sh
        PrologFlags=Alloc
        {CPU0}
        PartitionName=cpu Nodes=cpu0
        """,
        files={
            "prolog.sh": "#!/bin/sh\nexit 0\n",
            "task.sh": "#!/bin/sh\necho export SCRATCH=/scratch\n",
            "job_submit.lua": "function slurm_job_submit(job)\n"
            '  job.partition = job.partition or "cpu"\n'
            "  return slurm.SUCCESS\n"
            "end\n"
            "function slurm_job_modify() return slurm.SUCCESS end\n",
        },
        jobs={"srun printenv SCRATCH SLURM_JOB_PARTITION": "/scratch cpu"},
    ),
    "condominium": Style(
        f"""
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        MaxMemPerCPU=400
        {CPU0}
        PartitionName=DEFAULT Nodes=cpu0 DefMemPerCPU=100 MaxCPUsPerNode=2 MaxNodes=1
        PartitionName=cpu Default=YES PriorityTier=1
        PartitionName=owners PriorityTier=10 PreemptMode=OFF AllowGroups=ada
        """,
        jobs={"srun -p owners squeue -h -t running -o '%m %P'": "100M owners"},
        tpu_options=("--cpus-per-task=8",),
    ),
    "high_throughput": Style(
        f"""
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU,CR_LLN
        SchedulerParameters=batch_sched_delay=0,bf_busy_nodes,bf_continue,max_rpc_cnt=150
        Licenses=solver:2
        MaxArraySize=100001
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES SuspendTime=1
        """,
        jobs={"srun -L solver:2 -n2 printenv SLURM_PROCID": "0 1"},
    ),
    "locked_down": Style(
        f"""
        SelectType=select/cons_tres
        PrivateData=jobs,nodes,partitions,usage,users
        JobSubmitPlugins=require_timelimit
        DisableRootJobs=YES
        EnforcePartLimits=ALL
        SlurmdPort=7003
        SrunPortRange=60001-60100
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES MaxTime=10
        """,
        jobs={"srun -t5 id -un": "ada", "srun true 2>/dev/null || echo refused": "refused"},
        tpu_options=("-t5",),
        prefers_slurm_auth=True,
    ),
    "national_lab": Style(
        f"""
        SelectType=select/cons_tres
        PriorityType=priority/multifactor
        PriorityWeightAge=1000
        JobAcctGatherType=jobacct_gather/linux
        JobCompType=jobcomp/filetxt
        JobCompLoc=/var/spool/slurmctld/completed
        HealthCheckProgram=/etc/slurm/health.sh
        HealthCheckInterval=300
        NodeName=DEFAULT Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 TmpDisk=1 Features=ib
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES OverSubscribe=EXCLUSIVE
        """,
        files={
            "health.sh": "#!/bin/sh\nexit 0\n",
            "topology.yaml": "- topology: flat\n  cluster_default: true\n  flat: true\n",
        },
        jobs={"srun -C ib printenv SLURM_CPUS_ON_NODE": "2"},
    ),
}

CONSTRAINED = "ConstrainCores=yes\nConstrainRAMSpace=yes\nConstrainDevices=yes\n"
WITH_CGROUPS = f"""
        ProctrackType=proctrack/cgroup
        TaskPlugin=task/affinity,task/cgroup
        JobAcctGatherType=jobacct_gather/cgroup
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core_Memory
        {CPU0}
        PartitionName=cpu Nodes=cpu0 Default=YES DefMemPerCPU=200
"""
NOTHING = "#!/bin/sh\nexit 0\n"

# The settings for nodes in the files that sites start from. They need a machine with cgroup v1.
TEMPLATES = {
    "configurator": Style(
        f"""
        {WITH_CGROUPS}
        SlurmdLogFile=/var/log/slurmd-%n.log
        PropagateResourceLimits=ALL
        PrologFlags=Alloc,NoHold
        """,
        files={"cgroup.conf": CONSTRAINED},
        jobs={"srun hostname": "cpu0"},
    ),
    "openhpc": Style(
        f"""
        {WITH_CGROUPS}
        TaskPlugin=task/affinity
        Epilog=/etc/slurm/slurm.epilog.clean
        LaunchParameters=use_interactive_step
        HealthCheckProgram=/etc/slurm/nhc
        HealthCheckInterval=300
        """,
        files={"cgroup.conf": "", "slurm.epilog.clean": NOTHING, "nhc": NOTHING},
        jobs={"srun hostname": "cpu0"},
        warnings=("NHC checks nothing",),
    ),
    "deepops": Style(
        f"""
        {WITH_CGROUPS}
        TaskPlugin=affinity,cgroup
        SelectTypeParameters=CR_Core_Memory,CR_CORE_DEFAULT_DIST_BLOCK,CR_ONE_TASK_PER_CORE
        PrologFlags=Alloc,Serial,Contain
        Prolog=/etc/slurm/prolog.sh
        HealthCheckProgram=/etc/slurm/health.sh
        HealthCheckInterval=300
        HealthCheckNodeState=IDLE
        """,
        files={
            "cgroup.conf": CONSTRAINED,
            "prolog.sh": "#!/bin/sh\n[ -d /opt/slurm-tpu ] || /etc/slurm/shared/run-parts.sh\n",
            "shared/run-parts.sh": NOTHING,
            "health.sh": NOTHING,
        },
        jobs={"srun hostname": "cpu0"},
        node_type=TWO_HOSTS,
    ),
    "cluster_toolkit": Style(
        f"""
        {WITH_CGROUPS}
        PrologFlags=Contain,X11
        JobContainerType=job_container/tmpfs
        LaunchParameters=enable_nss_slurm,use_interactive_step
        """,
        files={
            "cgroup.conf": CONSTRAINED,
            "job_container.conf": "AutoBasePath=true\nBasePath=/run/jobs\n",
        },
        since={(24, 5): "SlurmctldParameters=enable_stepmgr\nPrologFlags=X11,RunInJob"},
        jobs={"srun ls /tmp": ""},
        node_type=TWO_HOSTS,
    ),
    "parallelcluster": Style(
        f"""
        {WITH_CGROUPS}
        Prolog=/etc/slurm/prolog.d/*
        Epilog=/etc/slurm/epilog.d/*
        PropagatePrioProcess=2
        TaskPluginParam=Cores
        """,
        files={"cgroup.conf": CONSTRAINED, "prolog.d/90_noop": NOTHING, "epilog.d/90": NOTHING},
        jobs={"srun hostname": "cpu0"},
    ),
}
