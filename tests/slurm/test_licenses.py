"""A pool's licenses and the notice of a pause, on a real slurmctld."""

import shlex
import time

import pytest

from slurm_tpu.checks.pools import parse_licenses
from slurm_tpu.checks.render import check_jobs
from slurm_tpu.cli.main import main
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.slurm import hostlist
from slurm_tpu.state.files import Pauses
from slurm_tpu.state.folder import Folder
from tests.slurm.configured_site import ConfiguredSite, pooled
from tests.slurm.sites import SMALL, nodeset

BASE = """
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
AuthInfo=cred_expire=5
SlurmdParameters=config_overrides
"""
SITE = f"""{BASE}
Licenses=matlab:4,ansys:2
NodeName=cpu1 NodeAddr=192.0.2.1 State=CLOUD
PartitionName=cpu Nodes=cpu1 Default=YES
PartitionName=urgent Nodes=lab-pod-[0-11] OverSubscribe=EXCLUSIVE
"""
LUA = """
function slurm_job_submit(job)
  if job.comment == "site" then job.licenses = "ansys" end
  return slurm.SUCCESS
end
"""
BIG, MIXED = "tpu-pool-big", "tpu-pool-mixed"
FOUR_CPUS = SMALL | {"CPUs": 4}
NODESETS = (
    pooled("pod", "v6e-16", 12),
    pooled("one", "v6e-8", 16, node_conf=FOUR_CPUS),
    pooled("half", "v6e-4", 8, node_conf=FOUR_CPUS),
    pooled("both", "v6e-8", 2, "mixed", node_count_static=1),
    pooled("rest", "v6e-8", 3, "mixed"),
    nodeset("free", "v6e-8", 2),
)


@pytest.fixture(scope="module")
def controller(new_cluster):
    with new_cluster() as cluster:
        pools = {"big": 32, "mixed": 24}
        yield ConfiguredSite(cluster, SITE, *NODESETS, lua=LUA, pools=pools).start()


@pytest.fixture
def site(controller):
    yield controller
    controller.user("scancel", "--me")


def licenses(site, job):
    shown = site.job(job, "Licenses").removesuffix("(null)")
    return dict(parse_licenses(shown))


def await_field(site, job, field, value):
    wait_for(lambda: site.job(job, field) == value, f"{field}={value} on job {job}")


def refusal(site, *options):
    done = site.user("sbatch", "--hold", *options, "--wrap", "true")
    assert done.returncode
    return done.stderr


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("-p pod", {BIG: 16}),
        ("-p pod -N2-8", {BIG: 16}),
        ("-p urgent", {BIG: 16}),
        ("-p one -n40 --overcommit", {BIG: 8}),
        ("-p one -N1-3", {BIG: 24}),
        ("-p one -N2-9", {BIG: 32}),
        ("-p half,one -N2", {BIG: 16}),
        ("-p one,free", {}),
        ("-p one,rest", {}),
        ("-p free", {}),
        ("-p both", {MIXED: 8}),
        ("-p rest", {MIXED: 8, f"{MIXED}.dynamic": 8}),
        ("-p pod -L matlab:2,ansys", {BIG: 16, "matlab": 2, "ansys": 1}),
        ("-p pod --comment=site", {BIG: 16, "ansys": 1}),
        (f"-p pod -L '{BIG}:1;matlab'", {BIG: 16, "matlab": 1}),
        (f"-p cpu -L {BIG}:32", {}),
        ("-p cpu -L matlab", {"matlab": 1}),
    ],
)
def test_a_job_asks_for_a_license_a_chip(site, options, wanted):
    assert licenses(site, site.submit("--hold", *shlex.split(options))) == wanted


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-N3",
        "-n4",
        "-n5",
        "-n3 -c3",
        "-n5 --ntasks-per-node=2",
        "-w lab-one-[1-2,5]",
    ],
)
def test_a_job_on_single_hosts_holds_the_chips_that_slurm_gives_it(site, options):
    job = site.submit("-p", "one", *options.split())
    hosts = hostlist.expand(site.await_nodes(job))
    assert licenses(site, job) == {BIG: 8 * len(hosts)}


def test_a_range_of_hosts_is_cut_to_the_pool_and_holds_chips_for_its_top(site):
    job = site.submit("-p", "one", "-N1-9")
    assert len(hostlist.expand(site.await_nodes(job))) <= 4
    assert licenses(site, job) == {BIG: 32}


@pytest.mark.parametrize(
    ("options", "chips", "pool"),
    [
        ("-p one -N5", 40, 32),
        ("-p one -n17", 40, 32),
        ("-p one -w lab-one-[0-5]", 48, 32),
        ("-p rest -N3", 24, 24),
        ("-p pod : -p cpu : -p pod : -p one", 40, 32),
    ],
)
def test_a_job_larger_than_its_pool_is_refused_with_both_sizes(site, options, chips, pool):
    said = refusal(site, *options.split())
    assert f"{chips} chips" in said
    assert f"has {pool}" in said


def test_a_choice_of_licenses_is_refused_only_in_a_pool(site):
    assert "slurm-tpu" in refusal(site, "-p", "pod", "-L", "matlab|ansys")
    assert "slurm-tpu" not in site.trial("sbatch", "-p", "free", "-L", "matlab|ansys")


def test_jobs_beyond_the_pool_wait_with_no_nodes(site):
    array = site.submit("-p", "one", "--array=0-4")
    last = f"{array}_4"
    await_field(site, last, "Reason", "Licenses")
    assert site.job(last, "NodeList") == ""
    site.user("scancel", f"{array}_0")
    site.await_nodes(last)
    assert licenses(site, last) == {BIG: 8}


@pytest.mark.parametrize("partitions", [("pod", "pod"), ("cpu", "pod")])
def test_a_heterogeneous_job_gets_its_nodes(site, partitions):
    job = site.submit("-t5", "-p", partitions[0], ":", "-t5", "-p", partitions[1])
    wait_for(lambda: site.job(job, "State").split() == ["CONFIGURING"] * 2, "both components")
    held = site.job(job, "Licenses").count(f"{BIG}:16")
    counted = partitions if site.cluster.version < (23, 2) else partitions[:1]
    assert held == counted.count("pod")


def test_an_interactive_heterogeneous_job_waits_for_chips_and_then_gets_them(site):
    running = site.submit("-p", "one", "-N3", "-t10")
    site.await_nodes(running)
    job, log = str(int(running) + 1), site.cluster.log / "salloc.log"
    command = ("salloc", "-t5", "-p", "pod", ":", "-t5", "-p", "pod", "true")
    site.cluster.controller.spawn(*command, user=USER, log=log)
    wait_for(lambda: job in log.read_text(), "salloc's job")
    waiting = {"Licenses", "Resources"}  # Slurm 22.05 says the second
    wait_for(lambda: waiting & set(site.job(job, "Reason").split()), "the wait for licenses")
    assert site.job(job, "NodeList") == ""

    site.user("scancel", running)

    wait_for(lambda: site.job(job, "State").split() == ["CONFIGURING"] * 2, "both components")


@pytest.mark.parametrize(
    ("submitted", "update", "wanted"),
    [
        ("-p pod", "licenses=", {BIG: 16}),
        ("-p pod", f"licenses={BIG}:1", {BIG: 16}),
        ("-p pod", "licenses=matlab", {BIG: 16, "matlab": 1}),
        ("-p pod -L matlab", "licenses=", {BIG: 16}),
        ("-p pod", "numtasks=8", {BIG: 16}),
        ("-p one -n5", "comment=fine", {BIG: 16}),
        ("-p one -n5", "licenses=matlab", {BIG: 16, "matlab": 1}),
        ("-p one", "numtasks=9 numnodes=3", {BIG: 24}),
        ("-p one -L matlab", "numnodes=3", {BIG: 24, "matlab": 1}),
        ("-p one -N3", "numnodes=1", {BIG: 8}),
        ("-p one -n9", "licenses=", {BIG: 24}),
        ("-p cpu -L matlab", "licenses=", {}),
    ],
)
def test_a_waiting_jobs_licenses_follow_an_update(site, submitted, update, wanted):
    job = site.submit("--hold", *submitted.split())
    done = site.user("scontrol", "update", f"jobid={job}", *update.split())
    assert done.returncode == 0, done.stderr
    assert licenses(site, job) == wanted


@pytest.mark.parametrize("size", ["-N2", "-n5"])
def test_a_job_moved_within_its_pool_asks_for_the_chips_of_its_new_hosts(site, size):
    job = site.submit("--hold", "-p", "half", size)
    # With no accounting, newer releases may fail any change of partition with a stale errno.
    done = site.user("scontrol", "update", f"jobid={job}", "partition=one")
    assert "slurm-tpu" not in done.stderr
    assert licenses(site, job) == {BIG: 8 if done.returncode else 16}


@pytest.mark.parametrize(
    ("submitted", "update"),
    [
        ("-p pod", "licenses=matlab|ansys"),
        ("-p cpu", f"licenses={BIG}:32"),
        ("-p one", "numnodes=5"),
        ("-p one", "numtasks=9"),
        ("-p one", "reqnodelist=lab-one-[0-1]"),
        ("-p one", "partition=free"),
        ("-p one", "partition=one,free"),
        ("-p one", "partition=rest"),
        ("-p free", "partition=one"),
    ],
)
def test_an_update_that_the_licenses_cannot_follow_is_refused(site, submitted, update):
    job = site.submit("--hold", *submitted.split())
    fields = "Partition:|,NumNodes:|,NumTasks:|,ReqNodes:|,Licenses"
    before = site.job(job, fields)
    assert site.user("scontrol", "update", f"jobid={job}", update).returncode
    assert site.job(job, fields) == before


def test_a_job_keeps_its_licenses_through_steps_an_update_and_a_requeue(site):
    node = "lab-one-15"
    job = site.submit("-p", "one", "-w", node, script="srun touch step && sleep 600")
    site.await_state(node, "powering_up")
    time.sleep(2)  # Slurm ignores a host that booted in the second of the request
    site.boot(node)
    wait_for((site.cluster.home / USER / "step").exists, "a step")
    site.user("scontrol", "update", f"jobid={job}", "licenses=")
    assert licenses(site, job) == {BIG: 8}
    site.user("scontrol", "requeuehold", job)
    await_field(site, job, "State", "PENDING")
    assert licenses(site, job) == {BIG: 8}

    shown = site.user("salloc", "-p", "one", "-w", node, "srun", "squeue", "-htR", "-o", "%W")
    assert shown.stdout.split() == [f"{BIG}:8"]


def test_a_paused_nodeset_admits_jobs_and_tells_their_owners(site):
    pauses, notice = Pauses(Folder(site.state_dir)), 'pod is paused: 100%s "$(id)" \\n'
    pauses.begin("pod", notice)
    pauses.begin("free", f"\x1b[2J{'x' * 100_000}")
    (site.state_dir / "paused.half").mkdir()

    def said(partition):
        done = site.user("sbatch", "--hold", "-p", partition, "--wrap", "true")
        assert done.returncode == 0
        return done.stderr

    assert said("pod,urgent").count(f"slurm-tpu: {notice}\n") == 1
    assert notice in said("urgent")
    flood = said("one,free")
    assert 100 < len(flood) < 1000
    assert "\x1b" not in flood
    assert said("half") == said("cpu") == ""
    pauses.end("pod")
    assert said("pod") == ""


def test_a_pool_is_resized_and_removed_without_stranding_a_job(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.etc / "slurm.conf"))
    monkeypatch.delenv("SLURM_TPU_CONFIG", raising=False)
    one = pooled("one", "v6e-8", 8)
    site = ConfiguredSite(cluster, BASE, one, pools={"big": 32}, bin_dir=cluster.bin_dir).start()
    running = site.submit("-p", "one", "-N2")
    site.await_nodes(running)
    waiting = site.submit("-p", "one", "-N4")
    assert site.errors() == []

    site.edit(one, pools={"big": 24})
    assert main(["render"]) == 1
    (risk,) = check_jobs(site.config)
    assert risk.message.endswith(f"job {waiting}")

    site.edit(one, pools={"big": 40})
    assert site.errors()
    site.render()
    assert f"{BIG}:40" in site.errors()[0]

    site.edit(nodeset("one", "v6e-8", 8))
    is_held = bool(check_jobs(site.config))
    site.render()
    assert BIG in site.errors()[0]
    site.restart()
    assert site.errors() == []
    assert site.job(running, "NodeList")
    assert (site.job(waiting, "PriorityLong") == "0") == is_held
    if is_held:
        cluster.run("scontrol", "update", f"jobid={waiting}", "licenses=")
        cluster.run("scontrol", "release", waiting)
    site.await_nodes(waiting)
