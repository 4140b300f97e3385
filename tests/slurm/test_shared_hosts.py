"""One chip or a whole host for each job, as a real slurmctld hands them out."""

import shlex

import pytest

from slurm_tpu.sandbox.cluster import USER
from tests.slurm.configured_site import ConfiguredSite, pooled
from tests.slurm.sites import nodeset

SITE = """
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
NodeName=cpu1 NodeAddr=192.0.2.1 State=CLOUD
PartitionName=cpu Nodes=cpu1 Default=YES
PartitionName=urgent Nodes=lab-sweep-[0-7] PriorityTier=2
PartitionName=alone Nodes=lab-sweep-[0-7] OverSubscribe=EXCLUSIVE
"""
OTHER = "root"
ONE = ("-psweep", "--gres=tpu:1")


@pytest.fixture(scope="module")
def site(new_cluster):
    nodesets = (
        pooled("sweep", "v6e-8", 8, share_hosts=True),
        nodeset("solo", "v6e-4", 1, spot=True),
        nodeset("pod", "v6e-16", 4),
    )
    with new_cluster() as cluster:
        yield ConfiguredSite(cluster, SITE, *nodesets, pools={"big": {"chips": 64}}).start()


@pytest.fixture
def held(site):
    """Submits a held job, and returns those of its fields and what its owner was told."""

    def submit(options, *fields):
        done = site.user("sbatch", "-H", "--parsable", *shlex.split(options), "--wrap", "true")
        assert done.returncode == 0, done.stderr
        found = [site.job(done.stdout.strip(), field) for field in fields]
        site.user("scancel", done.stdout.strip())
        return *found, done.stderr

    return submit


def test_a_users_jobs_fill_one_host_and_no_other_job_comes_beside_them(site):
    def start(*options, user=USER):
        command = ("sbatch", "--parsable", "-o/dev/null", *options, "--wrap", "true")
        job = site.cluster.run(*command, user=user).stdout.strip()
        return job, site.await_nodes(job)

    first, host = start(*ONE)
    others = [
        start(*ONE, user=OTHER),
        start("-purgent", "--gres=tpu:1", user="slurm"),
        start("-psweep"),
        start("-purgent"),
        start("-purgent", "--gres=tpu:8"),
        start(*ONE, "--exclusive"),
    ]
    siblings = [start(*ONE, *more) for more in [(), ("-n4",), ("-purgent",), *[()] * 4]]
    assert {node for _, node in siblings} == {host}
    assert len({host, start(*ONE)[1], *(node for _, node in others)}) == 8
    shares = [(site.job(j, "NumCPUs"), site.job(j, "Licenses")) for j in (first, others[2][0])]
    assert shares == [("22", "tpu-pool-big:1"), ("180", "tpu-pool-big:8")]
    assert site.errors() == []
    site.cluster.run("scancel", "--partition=sweep,urgent")


@pytest.mark.parametrize(
    ("options", "partition", "one_chip"),
    [
        ("--gres=tpu:1", "sweep", True),
        ("--gres=tpu:v6e:1", "sweep", True),
        ("--gres=tpu -p sweep", "sweep", True),
        ("--gres=tpu:4", "solo", False),
        ("--gres=tpu:8", "sweep", False),
        ("-C 'v6e&spot'", "solo", False),
        ("-C 4x4", "pod", False),
        ("--gres=tpu:1 -p sweep --exclusive", "sweep", False),
        ("--gres=tpu:1 -p alone", "alone", False),
        ("--gres=tpu:1 -p sweep,solo", "sweep,solo", False),
    ],
)
def test_a_request_gets_the_fewest_chips_that_fit(held, options, partition, one_chip):
    found, licenses, told = held(options, "Partition", "Licenses")
    assert (set(found.split(",")), licenses == "tpu-pool-big:1") == (
        set(partition.split(",")),
        one_chip,
    )
    assert ("pays for all" in told) == ("tpu:1 -p" in options and not one_chip)


def test_a_part_of_a_host_that_is_not_shared_is_told_what_it_pays_for(held):
    (told,) = held("-p pod --gres=tpu:1")
    assert "pays for all 16 chips" in told
    assert "-p sweep --gres=tpu:1" in held("-p solo --gres=tpu:1")[0]


def test_a_job_is_told_if_a_shared_host_makes_it_exclusive_on_the_sites_nodes(held):
    assert "whole nodes in cpu" in held("-p cpu,sweep")[0]


def test_a_job_with_one_chip_keeps_the_amounts_that_it_asks_for(held):
    assert held("--gres=tpu:1 -c4 --mem=2G", "NumCPUs", "MinMemory")[:2] == ("4", "2G")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("-p sweep --gres=tpu:2", "--gres=tpu:1 or --gres=tpu:8"),
        ("-p urgent --gres=tpu:v6e:4", "--gres=tpu:1 or --gres=tpu:8"),
        ("-p sweep --gres=tpu:1 -N2", "Use -N1"),
        ("-p sweep --gres=tpu:1 -c23", "22 CPUs and"),
        ("-p sweep --gres=tpu:1 -n12 -c2", "22 CPUs and"),
        ("-p sweep --gres=tpu:1 --mem=0", "--gres=tpu:8 for the whole"),
        ("-p sweep --gres=tpu:1 --mem-per-cpu=10G", "--gres=tpu:8 for the whole"),
        ("--gres=tpu:1 --mem=9000G", "--mem"),
        ("--gpus=1", "-p sweep --gres=tpu:1"),
        ("--gres=gpu:a100:4", "-p solo"),
        ("-p sweep --gpus-per-node=4 -N4", "only -p pod"),
        ("--gpus=3", "-p pod (v6e-16), -p solo"),
        ("--gres=tpu:16", "only -p pod"),
        ("-p pod --gres=tpu:16", "only -p pod"),
        ("-p pod -N1", "nodes=4"),
        ("-C 'v6e-16&spot'", "-p pod (v6e-16)"),
    ],
)
def test_any_other_request_is_told_what_to_type(site, options, advice):
    for command in ("sbatch", "srun"):
        assert advice in site.trial(command, *shlex.split(options))


@pytest.mark.parametrize(
    ("options", "update", "allowed"),
    [
        (ONE, "gres=tpu:2", False),
        (ONE, "oversubscribe=yes", False),
        (ONE, "numnodes=2", False),
        (ONE, "minmemorynode=900000", False),
        (ONE, "partition=alone", False),
        (ONE, "timelimit=5", True),
        (ONE, "licenses=tpu-pool-big:8", True),
        (("-psweep",), "gres=tpu:1", False),
    ],
)
def test_no_update_changes_a_jobs_share(site, options, update, allowed):
    job = site.submit("-H", *options)
    before = site.job(job, "Licenses")
    done = site.user("scontrol", "update", f"jobid={job}", update)
    after = site.job(job, "Licenses")
    site.user("scancel", job)
    assert (done.returncode == 0, after) == (allowed, before)
