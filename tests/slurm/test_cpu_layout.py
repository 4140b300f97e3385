"""A job gets as many hardware threads as `CPUs` in node_conf says."""

import re

import pytest

from slurm_tpu.sandbox.namespace import wait_for
from tests.slurm.sites import LiveSite, make_target, nodeset, our_conf

MASK = re.compile(r"final HW mask for node: (\w+)")


@pytest.mark.parametrize(
    ("node_type", "node_conf", "declared"),
    [
        ("tpu7x-8", {"CPUs": 200}, ("200", "2")),
        ("tpu7x-8", {"CPUs": 199}, ("198", "2")),
        ("tpu7x-8", {}, ("224", None)),
        ("tpu7x-8", {"CPUs": 224}, ("224", None)),
        ("tpu7x-8", {"CPUs": 112}, ("112", None)),  # one thread of each core
        ("tpu7x-8", {"CPUs": 200, "ThreadsPerCore": 1}, ("200", "1")),
        ("v6e-8", {"CPUs": 170}, ("170", None)),  # it has 180 cores
        ("v6e-8", {"CPUs": 340}, ("340", "2")),
    ],
)
def test_threads_are_declared_where_a_bare_count_would_lose_some(
    tmp_path, node_type, node_conf, declared
):
    target = make_target(tmp_path, "", nodeset("one", node_type, 1, node_conf=node_conf))
    (node,) = our_conf(target).records("NodeName")
    assert (node.get("CPUs"), node.get("ThreadsPerCore")) == declared


@pytest.mark.long
@pytest.mark.parametrize("defaults", ["", "NodeName=DEFAULT Sockets=2 CoresPerSocket=3"])
def test_slurmd_binds_a_job_to_the_declared_count(cluster, defaults):
    """hwloc shows slurmd the 22 cores and 44 threads of a v6e-1."""
    counts = (44, 40, 24, 22)
    nodesets = [
        nodeset(f"n{n}", "v6e-1", 1, node_conf={"CPUs": n, "RealMemory": 100}) for n in counts
    ]
    conf = f"SelectType=select/cons_tres\nTaskPlugin=task/affinity\n{defaults}"
    site = LiveSite(cluster, conf, *nodesets).start()
    cluster.controller.env["HWLOC_SYNTHETIC"] = "package:1 core:22 pu:2"

    def bound(count):
        site.await_nodes(site.submit("-p", f"n{count}"))
        site.boot(f"lab-n{count}-0")
        log = cluster.log / f"slurmd-lab-n{count}-0.log"
        mask = wait_for(lambda: MASK.search(log.read_text()), "the job's CPU mask")
        return int(mask[1], 16).bit_count()

    assert tuple(map(bound, counts)) == counts
