"""The guard and the topology on a real slurmctld, on a site with settings of its own."""

import shlex

import pytest

from slurm_tpu.checks.audit import audit, read_installation
from slurm_tpu.slurm.client import read_live
from tests.slurm.sites import LiveSite, nodeset

SITE = """
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
TopologyPlugin=topology/tree
SchedulerParameters=batch_sched_delay=0
JobSubmitPlugins=lua
PrivateData=usage
MaxMemPerNode=500
GresTypes=bandwidth
SuspendExcNodes=cpu[1-3]:1
NodeName=DEFAULT Sockets=2 CoresPerSocket=3 RealMemory=1000 Gres=bandwidth:1 MemSpecLimit=10
NodeName=cpu[1-3] NodeAddr=10.0.0.[91-93] State=CLOUD
PartitionName=DEFAULT LLN=YES DefMemPerCPU=10 MaxNodes=2
PartitionName=cpu Nodes=cpu[1-3] Default=YES
PartitionName=DEFAULT LLN=NO MaxNodes=UNLIMITED
PartitionName=everything Nodes=ALL
PartitionName=urgent Nodes=lab-pod-[0-15] PriorityTier=2 OverSubscribe=EXCLUSIVE
PartitionName=DEFAULT LLN=YES MaxNodes=2 Default=YES
"""
TOPOLOGY = "SwitchName=rack Nodes=cpu[1-2]\nSwitchName=root Switches=rack"
LUA = """
function slurm_job_submit(job)
  if job.comment == "refuse" then
    slurm.log_user("the site says no")
    return slurm.ERROR
  end
  if job.comment == "route" then job.partition = "pod" end
  if job.comment == "crash" then error("a fault in the site's script") end
  if job.comment ~= "silent" then return slurm.SUCCESS end
end
function slurm_job_modify(job)
  return job.comment == "refuse" and slurm.ERROR or slurm.SUCCESS
end
"""
WHOLE = ("lab-pod-[8-11]", "lab-pod-[12-15]")


@pytest.fixture(scope="module")
def site(new_cluster):
    """Of the four slices of `pod`, the first two have each lost a host."""
    nodesets = (
        nodeset("pod", hosts=12, node_count_static=4),
        nodeset("spare", hosts=4),
        nodeset("pair", "v5p-16", hosts=2),
        nodeset("one", "v6e-8", hosts=3),
    )
    with new_cluster() as cluster:
        site = LiveSite(cluster, SITE, *nodesets, topology=TOPOLOGY, lua=LUA).start()
        site.update("lab-pod-1", "state=drain", "reason=test")
        site.update("lab-pod-6", "state=down", "reason=test")
        yield site


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-N4",
        "-N2-8",
        "-n4",
        "-n9",
        "-N4 --ntasks-per-node=2",
        "-n8 --ntasks-per-node=2",
        "-n4 --overcommit",
        "--gres=tpu:4",
        "--mem=600000",
        "-C v6e-16",
        "--prefer=v6e",
        "-x lab-pod-9",
        "-w lab-pod-11,lab-pod-[8-10]",
        "--switches=2@0:01",
        "--use-min-nodes -N1-4",
        "--comment=silent",
        "--comment=crash",
        "-p cpu --comment=route",
        "-p urgent",
        "-p urgent,pod",
    ],
)
def test_a_request_gets_one_whole_slice(site, options):
    for command in ("sbatch", "srun"):
        assert site.trial(command, "-p", "pod", *shlex.split(options)) in WHOLE


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("-N1", "use -N4"),
        ("-N2", "use -N4"),
        ("-N0", "use -N4"),
        ("-N8", "srun -p pod : -p pod"),
        ("-n1", "at least -n4"),
        ("-n2", "at least -n4"),
        ("-n2 --comment=crash", "at least -n4"),
        ("-n2 --comment=silent", "at least -n4"),
        ("-p cpu -n2 --comment=route", "at least -n4"),
        ("-n4 --ntasks-per-node=2", "-N4 --ntasks-per-node=2"),
        ("--contiguous", "--contiguous"),
        ("--spread-job", "--spread-job"),
        ("-C '[v6e*2&tpu*2]'", "FEATURE*N"),
        ("-w lab-pod-9", "all the hosts of one slice"),
        ("-w lab-pod-[10-13]", "all the hosts of one slice"),
        ("-p urgent -N2", "use -N4"),
        ("-p pod,pair", "(4 and 2)"),
        ("-p cpu,pod", "(4 and 1)"),
        ("-p one,pod", "(1 and 4)"),
        ("-p everything,one", "everything mixes TPU nodes"),
        ("--comment=refuse", "the site says no"),
    ],
)
def test_a_request_that_would_split_a_slice_is_refused_with_the_right_form(site, options, advice):
    for command in ("sbatch", "srun"):
        assert advice in site.trial(command, "-p", "pod", *shlex.split(options))


def test_srun_is_told_to_count_hosts_when_it_counts_tasks_by_host(site):
    assert "-N4 --ntasks-per-node=4" in site.trial("srun", "-p", "pod", "--ntasks-per-node=4")


def test_each_component_of_a_heterogeneous_job_is_guarded(site):
    assert "use -N4" in site.trial("sbatch", "-p", "pod", ":", "-p", "pod", "-N2")


def test_a_job_may_take_several_single_hosts(site):
    assert site.trial("sbatch", "-p", "one", "-N3") == "lab-one-[0-2]"
    assert site.trial("sbatch", "-p", "cpu,one").startswith(("cpu", "lab-one"))


def test_the_sites_nodes_run_jobs_under_its_own_switch_or_none(site):
    assert site.trial("sbatch", "-N2") == "cpu[1-2]"
    assert site.trial("sbatch", "-w", "cpu3") == "cpu3"


def test_a_partition_of_all_nodes_wakes_no_tpu(site):
    assert site.trial("sbatch", "-p", "everything", "-x", "cpu[1-2]") == "cpu3"
    for options in (["-x", "cpu[1-3]"], ["-w", "lab-one-0"], ["-N4"]):
        assert "failure" in site.trial("sbatch", "-p", "everything", *options)


def test_slurms_commands_find_nothing_to_complain_of(site):
    assert site.user("sinfo").stderr == ""


def test_our_nodes_take_nothing_from_the_sites_default_line(site):
    shown = site.cluster.run("scontrol", "show", "node", "lab-pod-0").stdout.split()
    features = "AvailableFeatures=tpu,v6e,v6e-16,4x4,on_demand"
    assert {"CPUTot=180", "Gres=tpu:v6e:4", features} <= set(shown)
    assert not any(word.startswith("MemSpecLimit") for word in shown)


@pytest.mark.parametrize(
    ("submitted", "update", "allowed"),
    [
        ("pod", "comment=fine", True),
        ("pod", "partition=spare", True),
        ("pod", "numnodes=4", True),
        ("pod", "numtasks=8", True),
        ("pod", "comment=refuse", False),
        ("pod", "numnodes=2", False),
        ("pod", "numnodes=8", False),
        ("pod", "numtasks=2", False),
        ("pod", "contiguous=yes", False),
        ("pod", "reqnodelist=lab-pod-[10-13]", False),
        ("pod", "partition=pair", False),
        ("pod", "partition=pod,cpu", False),
        ("cpu", "partition=pod", False),
        ("cpu", "partition=one", True),
        ("everything", "partition=one", False),
    ],
)
def test_a_waiting_job_cannot_be_changed_into_a_split(site, submitted, update, allowed):
    job = site.submit("--hold", "-p", submitted)
    done = site.user("scontrol", "update", f"jobid={job}", update)
    site.user("scancel", job)
    # With no accounting, newer releases may fail any change of partition with a stale errno.
    passed = done.returncode == 0 or "Resource temporarily unavailable" in done.stderr
    assert passed == allowed, done.stderr


def test_the_audit_follows_the_running_controller(site):
    def findings():
        conf = site.cluster.etc / "slurm.conf"
        live = read_live(str(site.cluster.bin_dir), conf)
        return [found.message for found in audit(site.config, read_installation(conf), live)]

    (only,) = findings()
    assert "everything takes in TPU nodes" in only
    site.cluster.run("scontrol", "update", "partitionname=pair", "minnodes=1", "lln=yes")
    changed = findings()
    site.cluster.run("scontrol", "update", "partitionname=pair", "minnodes=2", "lln=no")
    assert "MinNodes=1 on pair, not 2; LLN=YES on pair" in changed[0]


def test_jobs_wait_rather_than_join_broken_slices(cluster):
    """Also with the default SelectType, and with a TPU partition as the site's default."""
    default = nodeset(hosts=16, partition_conf={"Default": "YES"})
    site = LiveSite(cluster, "SchedulerParameters=batch_sched_delay=0", default).start()
    site.update("lab-pod-1,lab-pod-6", "state=drain", "reason=test")
    assert "at least -n4" in site.trial("srun", "-n2")

    *placed, third = site.submit(), site.submit("-n8"), site.submit()

    assert {site.await_nodes(job) for job in placed} == set(WHOLE)
    assert site.job(third, "State") == "PENDING"
    site.update("lab-pod-6", "state=undrain")
    site.submit("--hold")  # prompts a scheduling pass
    assert site.await_nodes(third) == "lab-pod-[4-7]"


def test_a_reservation_brings_its_partition(site):
    words = "reservationname=r users=ada starttime=now duration=5 partitionname=spare nodes=ALL"
    site.cluster.run("scontrol", "create", "reservation", *words.split())
    refused, granted = (site.trial("srun", "--reservation=r", tasks) for tasks in ("-n2", "-n4"))
    site.cluster.run("scontrol", "delete", "reservationname=r")
    assert "at least -n4" in refused
    assert granted == "lab-spare-[0-3]"


def test_a_site_with_topology_yaml_keeps_it(cluster):
    """Releases before 25.05 do not know the file, and use topology.conf."""
    own = "- topology: flat\n  cluster_default: true\n  flat: true\n"
    cpu = "NodeName=cpu1 NodeAddr=10.0.0.91 State=CLOUD\nPartitionName=cpu Nodes=cpu1"
    site = LiveSite(cluster, cpu, nodeset(), files={"topology.yaml": own})
    for ours in cluster.etc.glob("slurm-tpu-topology.yaml"):
        cluster.write("topology.yaml", own + ours.read_text())
    site.start().update("lab-pod-1", "state=drain", "reason=test")

    assert site.trial("sbatch", "-p", "pod") == "lab-pod-[4-7]"
    assert site.trial("sbatch", "-p", "cpu") == "cpu1"
    conf = cluster.etc / "slurm.conf"
    assert audit(site.config, read_installation(conf), read_live(str(cluster.bin_dir), conf)) == []


def test_slices_stay_whole_beside_dynamic_nodes(cluster):
    """Slurm then heeds switches only for the jobs that the guard marks."""
    conf = "SelectType=select/cons_tres\nMaxNodeCount=5\nSchedulerParameters=batch_sched_delay=0"
    site = LiveSite(cluster, conf, nodeset(hosts=12)).start()
    site.update("lab-pod-1,lab-pod-6", "state=drain", "reason=test")

    first, second = site.submit("-p", "pod"), site.submit("-p", "pod", "--switches=2@0:00")
    site.user("scontrol", "update", f"jobid={second}", "switches=0")

    assert site.await_nodes(first) == "lab-pod-[8-11]"
    site.update("lab-pod-6", "state=undrain")
    site.submit("--hold", "-p", "pod")  # prompts a scheduling pass
    assert site.await_nodes(second) == "lab-pod-[4-7]"
