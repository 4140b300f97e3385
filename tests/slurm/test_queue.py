"""Slurm's own scheduler over a pool, and our reads of all that it goes by."""

import pytest

from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.scheduling import Preemption, Qos
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.driver.queue_reads import with_constraints
from slurm_tpu.sandbox.cluster import ACCOUNTING_CONF
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.slurm import answers, version
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.state.files import PoolChips
from slurm_tpu.state.folder import Folder
from tests.slurm.configured_site import ConfiguredSite, pooled
from tests.slurm.sites import nodeset

# No timer ever runs a scheduler, so a job starts only if Slurm looks at it when something changes.
SITE = """
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=86400,bf_interval=-1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=cpu1 NodeAddr=192.0.2.1 State=CLOUD
PartitionName=cpu Nodes=cpu1 Default=YES
PartitionName=urgent Nodes=lab-two-[0-1] OverSubscribe=EXCLUSIVE PriorityTier=5 PreemptMode=OFF
"""
NODESETS = pooled("one", "v6e-8", 8), pooled("two", "v6e-8", 2), nodeset("other", "v6e-8", 2)


@pytest.fixture(scope="module")
def controller(new_cluster):
    with new_cluster() as cluster:
        yield ConfiguredSite(cluster, SITE, *NODESETS, pools={"big": 16}).start()


@pytest.fixture
def site(controller):
    yield controller
    controller.user("scancel", "--me")
    wait_for(lambda: not controller.user("squeue", "-h").stdout, "the queue to empty")


@pytest.fixture
def client(site):
    return SlurmClient(str(site.cluster.bin_dir), site.cluster.etc / "slurm.conf")


def fill_pool(site):
    job = site.submit("-pone", "-N2")
    site.await_nodes(job)
    return job


def test_a_long_queue_for_the_pool_delays_no_job_of_the_sites(site):
    fill_pool(site)
    site.user("sh", "-ec", "for _ in $(seq 120); do sbatch -pone --wrap true; done")
    site.await_nodes(site.submit("-pcpu"))


def test_a_later_job_takes_the_licenses_that_a_larger_one_waits_for(site):
    site.await_nodes(site.submit("-pone"))
    large = site.submit("-pone", "-N2")
    site.await_nodes(site.submit("-pone"))
    assert site.job(large, "Reason") == "Licenses"


def test_an_urgent_job_preempts_for_the_chips_of_another_nodeset(site, client):
    low, urgent = fill_pool(site), site.submit("-purgent")
    can = site.cluster.version >= version.RECLAIMS_LICENSES
    assert client.site().preemption is (Preemption.BY_PARTITION if can else Preemption.NONE)
    if can:
        wait_for(lambda: site.job(low, "RestartCnt") == "1", "the preemption")
    else:
        wait_for(lambda: site.job(urgent, "Reason") == "Licenses", "the wait for licenses")


@pytest.mark.parametrize(("hosts", "partitions"), [(1, "one,other"), (2, "other")])
def test_a_job_that_cannot_be_requeued_is_not_sent_to_a_full_pool(site, hosts, partitions):
    PoolChips(Folder(site.state_dir)).write({"bigger": 0, "big": 8})
    request = "-pone,other", "--hold", f"-N{hosts}"
    assert site.job(site.submit(*request, "--no-requeue"), "Partition") == partitions
    assert site.job(site.submit(*request), "Partition") == "one,other"
    assert site.trial("srun", "-pone,other", "-N2").startswith("lab-other-")


def test_squeue_and_sinfo_know_every_field_that_we_ask_for(site):
    fields = {
        "squeue": (*answers.queue_fields(site.cluster.version), *answers.BATCH_FIELDS),
        "sinfo": answers.HOST_FIELDS,
    }
    for program, names in fields.items():
        usual = site.user(program).stderr
        assert site.user(program, "-O", answers.output_format(names, "|")).stderr == usual


@pytest.mark.parametrize("others", [0, 20])
def test_a_jobs_request_is_read_whole(site, client, others):
    job = int(site.submit("--hold", "-purgent,one", "-t1-2", "-xlab-one-[2-3]"))
    shown = client.site()
    read = SlurmSnapshot({}, *client.queue())
    whole = with_constraints(read, client, site.config, shown, all_slices(site.config))
    pending = next(each for each in whole.pending if each.id == job)
    excluded = client.excluded_nodes([job, *range(9000, 9000 + others)])[job]
    assert list(pending.excluded) == list(excluded) == ["lab-one-2", "lab-one-3"]
    assert (pending.partitions, pending.time_limit) == (("urgent", "one"), 26 * 3600)
    urgent, ours = shown.partitions["urgent"], shown.partitions["one"]
    assert (list(urgent.nodes), urgent.tier) == (["lab-two-0", "lab-two-1"], 5)
    assert (urgent.preemptible, ours.preemptible, ours.tier) == (False, True, 1)
    assert (pending.qos, ours.qos, shown.exempt_time) == ("", "", 0)


def test_a_job_that_has_ended_is_not_run_again_by_our_preemption(site, client):
    job = fill_pool(site)
    site.user("scancel", job)
    wait_for(lambda: site.job(job, "State") == "CANCELLED", "its end")
    assert client.apply([ChangeJob(JobChange.PREEMPT, int(job))]) == []
    assert site.job(job, "State") == "CANCELLED"


def test_what_a_running_job_holds_is_read(site, client):
    job = int(fill_pool(site))
    (held,) = client.jobs([job])
    assert (held.partition, held.licenses) == ("one", (("tpu-pool-big", 16),))
    assert client.free_licenses() == {"tpu-pool-big": 0}


def test_reservations_are_read_and_bar_the_jobs_that_would_run_into_them(site, client):
    create = ("scontrol", "create", "reservation", "duration=60", "users=root")
    site.cluster.run(
        *create, "reservationname=a b=c", "start=now+1hour", "nodes=lab-other-0", "flags=maint"
    )
    site.cluster.run(*create, "reservationname=now", "start=now", "nodes=lab-other-1", "flags=flex")
    try:
        later, now = client.reservations()
        assert (later.name, list(later.nodes), later.flexible) == ("a b=c", ["lab-other-0"], False)
        assert (now.ends_at - now.starts_at, now.flexible) == (3600, True)
        wait_for(lambda: client.hosts(["lab-other-1"])["lab-other-1"].reserved, "the flag")
        long, short = site.submit("-pother", "-t120"), site.submit("-pother", "-t10")
        assert (site.await_nodes(short), site.job(long, "State")) == ("lab-other-0", "PENDING")
    finally:
        for name in ("a b=c", "now"):
            site.cluster.run("scontrol", "delete", f"reservationname={name}")


@pytest.mark.long
@pytest.mark.suites("trixie", "sid")
def test_a_job_preempts_for_chips_by_qos(cluster):
    conf = SITE.replace("partition_prio", "qos") + ACCOUNTING_CONF
    site = ConfiguredSite(cluster, conf, *NODESETS, pools={"big": 16})
    cluster.start_slurmdbd()
    cluster.run("sacctmgr", "-i", "add", "qos", "high", "preempt=normal", "preemptexempttime=1-2")
    low = fill_pool(site.start())
    site.submit("-ptwo", "--qos=high")
    wait_for(lambda: site.job(low, "RestartCnt") == "1", "the preemption")
    client = SlurmClient(str(cluster.bin_dir), cluster.etc / "slurm.conf")
    assert client.site().preemption is Preemption.BY_QOS
    assert client.qoses() == {"high": Qos(frozenset(["normal"]), 26 * 3600), "normal": Qos()}
    assert {job.qos for job in client.queue()[1]} >= {"normal"}


@pytest.mark.long
@pytest.mark.suites("trixie", "sid")
def test_the_times_for_which_a_job_is_exempt_from_preemption_are_read(cluster):
    conf = SITE.replace("PreemptMode=OFF", "QOS=kept") + ACCOUNTING_CONF + "PreemptExemptTime=90\n"
    site = ConfiguredSite(cluster, conf, *NODESETS, pools={"big": 16})
    cluster.start_slurmdbd()
    cluster.run("sacctmgr", "-i", "add", "qos", "kept", "preemptexempttime=0")
    fill_pool(site.start())
    urgent = site.submit("-purgent")
    wait_for(lambda: site.job(urgent, "Reason") == "Licenses", "the wait for licenses")
    client = SlurmClient(str(cluster.bin_dir), cluster.etc / "slurm.conf")
    shown, read = client.site(), SlurmSnapshot({}, *client.queue())
    whole = with_constraints(read, client, site.config, shown, all_slices(site.config))
    assert (shown.exempt_time, shown.partitions["urgent"].qos) == (5400, "kept")
    assert whole.constraints.qoses == {"kept": Qos(exempt_time=0), "normal": Qos()}
