"""Asking for a TPU by its type, and for what no TPU host has, on a real slurmctld."""

import shlex

import pytest

from tests.slurm.sites import LiveSite, nodeset

SITE = """
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0
GresTypes=fpga
NodeName=cpu[1-2] NodeAddr=10.0.0.[91-92] State=CLOUD CPUs=8 RealMemory=1000 Features=v6e-4,fast
PartitionName=cpu Nodes=cpu[1-2] Default=YES
PartitionName=retired Nodes=cpu[1-2] State=INACTIVE Alternate=one
PartitionName=everything Nodes=ALL
PartitionName=urgent Nodes=lab-pod-[0-3] PriorityTier=2 OverSubscribe=EXCLUSIVE
"""
POD, ONE, PAIR, OLD = "lab-pod-[0-3]", "lab-one-0", "lab-pair-[0-1]", "lab-old-0"


@pytest.fixture(scope="module")
def site(new_cluster):
    nodesets = (
        nodeset("pod", "v6e-16", hosts=4),
        nodeset("one", "v6e-8", hosts=1),
        nodeset("pair", "v5p-16", hosts=2),
        nodeset("old", "v4-8", hosts=1),
    )
    with new_cluster() as cluster:
        yield LiveSite(cluster, SITE, *nodesets).start()


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("-C v6e-16", POD),
        ("-C v5p", PAIR),
        ("-C 'tpu&v6e-8'", ONE),
        ("-C 'v5p-16|v5p'", PAIR),
        ("-C v4-8", OLD),
        ("-C 'tpu&v4'", OLD),
        ("--gres=tpu:v5p:4", PAIR),
        ("--gres=tpu:v5p", PAIR),
        ("--gres=tpu:8", ONE),
        ("--gres=tpu:4 -C v6e-16", POD),
        ("-C v6e --mem=700G", ONE),
        ("-p pod --gres=tpu:v6e:4", POD),
        ("-p pod --gres=tpu:4", POD),
        ("-p pod --mem=648000M -c180", POD),
        ("-p urgent -C v6e-16", POD),
        ("-p cpu,one -C v6e", ONE),
        # These are the site's own, and stay so.
        ("", "cpu1"),
        ("-C v6e-4", "cpu1"),
        ("-p retired -C v6e-8", ONE),
        ("-p pod --gres=tpu:16,tpu:4", POD),
        ("-C 'fast|v6e'", "cpu1"),
        ("--gres=none", "cpu1"),
    ],
)
def test_a_request_finds_its_hosts(site, options, nodes):
    for command in ("sbatch", "srun"):
        assert site.trial(command, *shlex.split(options)) == nodes


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("-C v6e", "-p one (v6e-8), -p pod (v6e-16)."),
        ("--gres=tpu:v6e:4", "-p one (v6e-8), -p pod (v6e-16)."),
        ("-C v6e-256", "-p old (v4-8), -p one (v6e-8), -p pair (v5p-16), -p pod (v6e-16)."),
        ("-C tpu7x", "-p pair (v5p-16)"),
        ("--gres=tpu:16", "-p pod (v6e-16)"),
        ("-p cpu -C v6e-16", "fits -p pod"),
        ("-p everything --gres=tpu:v5p:4", "fits -p pair"),
        ("-p pod -C v5p", "fits -p pair"),
        ("-p pod -C v6e-32", "-C v6e-16"),
        ("-p pod -C 'v6e-16&spot'", "lack the feature spot"),
        ("-p pod --gres=tpu:16", "--gres=tpu:v6e:4"),
        ("-p urgent --gres=tpu:v5e:4", "--gres=tpu:v6e:4"),
        ("-p pod --gres=gpu:1", "no GPUs"),
        ("-p pod --gpus=4", "only -p old"),
        ("-p pod --gres=fpga:1", "no GRES fpga"),
        ("-p pod --mem=2T", "--mem=648000M"),
        ("-p pod -c181", "180 CPUs"),
        ("-p one -N2", "at most -N1"),
        ("-C v6e-16 -N2", "use -N4"),
    ],
)
def test_a_request_that_cannot_fit_is_told_what_to_type(site, options, advice):
    for command in ("sbatch", "srun"):
        assert advice in site.trial(command, *shlex.split(options))


def test_a_generation_that_cpus_have_too_finds_no_tpu(site):
    site.update("cpu2", "availablefeatures=v4", "activefeatures=v4")
    assert site.trial("sbatch", "-C", "v4") == "cpu2"


def test_a_preferred_feature_stands_in_for_a_tpus(site):
    job = site.submit("--hold", "--prefer=fast", "-Cv6e-8")
    partition = site.job(job, "Partition")
    site.user("scancel", job)
    assert partition == "cpu"


def test_more_memory_a_cpu_than_a_host_has_is_told_the_most(site):
    done = site.user("sbatch", "--test-only", "-ppod", "--mem-per-cpu=8G", "--wrap", "true")
    assert "--mem-per-cpu=3600M" in done.stderr


def test_each_component_finds_its_own_partition(site):
    job = site.submit("--hold", "-Cv6e-16", ":", "--hold", "--gres=tpu:v5p:4")
    partitions = site.job(job, "Partition").split()
    site.user("scancel", job)
    assert sorted(partitions) == ["pair", "pod"]


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ("-p pod", False),
        ("-p pod -n4", False),
        ("-p pod --ntasks-per-node=1", False),
        ("-p one -n1", False),
        ("-p cpu -n4", False),
        ("-p pod -n8", True),
        ("-p pod --ntasks-per-node=4", True),
        ("-p one -n8", True),
        ("-C v6e-8 -n8", True),
    ],
)
def test_several_tasks_a_host_get_a_warning(site, options, warned):
    done = site.user("sbatch", "--hold", "--parsable", *options.split(), "--wrap", "true")
    site.user("scancel", done.stdout.strip())
    assert (done.returncode, "--ntasks-per-node=1" in done.stderr) == (0, warned)
