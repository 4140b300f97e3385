"""What goes into the rendered files."""

from functools import partial

import pytest

from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.install import render
from slurm_tpu.slurm.site_conf import read_rendered
from tests.slurm.sites import make_target, nodeset, our_conf


@pytest.fixture
def target(tmp_path):
    return partial(make_target, tmp_path)


def record(target, key):
    (line,) = our_conf(target).find(key)
    return line


def switches(target):
    lines = render(target)["slurm-tpu-topology.conf"].splitlines()
    return [line.partition(" Nodes=")[2] for line in lines if line.startswith("SwitchName")]


@pytest.mark.parametrize(
    ("site", "key", "merged"),
    [
        ("GresTypes=gpu", "GresTypes", "gpu,tpu"),
        ("GresTypes=tpu,gpu", "GresTypes", "tpu,gpu"),
        ("JobSubmitPlugins=throttle", "JobSubmitPlugins", "throttle,lua"),
        ("JobSubmitPlugins=job_submit/lua", "JobSubmitPlugins", "job_submit/lua"),
        ("PrivateData=jobs,users", "PrivateData", "jobs,users,cloud"),
        ("SuspendExcNodes=n[1-4]:2", "SuspendExcNodes", "n[1-4]:2,lab-pod-[0-3]"),
        ("ResumeRate=10", "ResumeRate", "0"),
        ("SuspendTime=60", "SuspendTime", "INFINITE"),
        (
            "SlurmctldParameters=Power_Save_Interval=30,rl_enable",
            "SlurmctldParameters",
            "power_save_interval=1,rl_enable,enable_configless,idle_on_node_suspend,cloud_reg_addrs",
        ),
    ],
)
def test_a_cluster_wide_key_keeps_the_sites_part_and_any_change_is_told(target, site, key, merged):
    made = target(site, nodeset(node_count_static=4), version=(22, 5))
    old = site.partition("=")[2]
    assert our_conf(made).get(key) == merged
    told = {change.key: change.old for change in install.setting_changes(made)}
    assert told.get(key) == (None if old == merged else old)


def test_a_sites_own_power_saving_and_security_stay(target):
    site = "SuspendProgram=/s ResumeProgram=/r SuspendTime=60 ResumeTimeout=30 AuthInfo=ttl=300"
    made = target(site, nodeset(timeouts={"suspend_time": 7, "resume_timeout": "10m"}))
    for key in ("SuspendTime", "ResumeTimeout", "SuspendTimeout", "AuthInfo", "SelectType"):
        assert our_conf(made).get(key) is None
    partition = record(made, "PartitionName")
    assert (partition.get("SuspendTime"), partition.get("ResumeTimeout")) == ("7", "600")


@pytest.mark.parametrize(
    ("version", "site", "value"),
    [
        ((22, 5), "", "1800"),
        ((22, 5), "ResumeTimeout=600", "1800"),
        ((22, 5), "ResumeTimeout=1801", None),
        ((22, 5), "ResumeTimeout=INFINITE", None),
        ((23, 2), "", None),
    ],
)
def test_srun_waits_as_long_as_the_slowest_nodeset_may_take(target, version, site, value):
    slow = nodeset("slow", timeouts={"resume_timeout": "2h"})
    assert our_conf(target(site, nodeset(), slow, version=version)).get("ResumeTimeout") == value


@pytest.mark.parametrize(
    ("version", "word", "present"),
    [
        ((22, 5), "PrivateData=cloud", True),
        ((23, 2), "PrivateData=cloud", False),
        ((23, 2), "cloud_reg_addrs", True),
        ((23, 11), "cloud_reg_addrs", False),
        ((25, 5), "requeue_delay", False),
        ((25, 11), "SchedulerParameters=defer,requeue_delay=5", True),
    ],
)
def test_each_release_gets_what_it_knows(target, version, word, present):
    text = render(target("SchedulerParameters=defer", version=version))["slurm-tpu.conf"]
    assert (word in text) == present


def test_a_sites_requeue_delay_stands(target):
    made = target("SchedulerParameters=requeue_delay=60", version=(26, 5))
    assert [w for w in our_conf(made).words("SchedulerParameters") if "requeue" in w] == [
        "requeue_delay=60"
    ]


@pytest.mark.parametrize(
    ("site", "version", "ours"),
    [
        ("", (22, 5), "/bin/true"),
        ("Epilog=/etc/slurm/epilog.d/*", (24, 11), None),
        ("Epilog=epilog.sh", (23, 11), None),
        ("Epilog=epilog.sh", (24, 11), "/bin/true"),
    ],
)
def test_a_node_hook_never_replaces_the_sites(target, site, version, ours):
    assert our_conf(target(site, version=version)).get("Epilog") == ours


def test_our_prolog_is_never_run_beside_the_sites(target):
    assert our_conf(target("PrologSlurmctld=/site", version=(24, 5))).get("PrologSlurmctld") is None


def test_a_slice_has_a_switch_and_single_hosts_share_one(target):
    site, own = "NodeName=cpu[1-3]", {"topology.conf": "SwitchName=s Nodes=cpu2"}
    made = target(site, nodeset(), nodeset("one", "v6e-8", 2), nodeset("none", hosts=0), files=own)
    assert switches(made) == ["lab-pod-[0-3]", "lab-pod-[4-7]", "lab-one-[0-1]", "cpu[1,3]"]
    partitions = our_conf(made).find("PartitionName")
    assert [(line.value, line.get("MaxNodes")) for line in partitions] == [
        ("pod", "4"),
        ("one", None),
    ]


def test_node_conf_and_partition_conf_take_effect(target):
    node_conf = {"RealMemory": 1000, "MemSpecLimit": 100, "Features": "fast", "Gres": "disk:1"}
    made = target("", nodeset(node_conf=node_conf, partition_conf={"AllowGroups": "ml"}))
    node, partition = record(made, "NodeName"), record(made, "PartitionName")
    assert (node.get("Features"), node.get("Gres")) == (
        "tpu,v6e,v6e-16,4x4,on_demand,fast",
        "tpu:v6e:4,disk:1",
    )
    assert (partition.get("DefMemPerNode"), partition.get("AllowGroups")) == ("900", "ml")


def test_cpus_follow_the_sockets_in_node_conf(target):
    made = target("", nodeset(node_conf={"Sockets": 2, "CoresPerSocket": 8, "ThreadsPerCore": 2}))
    assert record(made, "NodeName").get("CPUs") == "32"


def test_a_service_that_owns_the_tpu_takes_the_gres(target):
    served = nodeset(services=[{"name": "serve", "image": "example.test/s:1", "tpu": True}])
    assert record(target("", served), "NodeName").get("Gres") is None


@pytest.mark.parametrize(
    ("site", "partition_conf", "max_time"),
    [
        ("", {}, "120"),
        ("PartitionName=DEFAULT MaxTime=1-0", {}, "120"),
        ("PartitionName=DEFAULT MaxTime=30", {}, None),
        ("", {"MaxTime": "45"}, "45"),
    ],
)
def test_no_job_may_outlast_a_flex_start_slice(target, site, partition_conf, max_time):
    entry = {"kind": "flex_start", "max_run_duration": "2h", "max_wait": "5m"}
    made = target(site, nodeset(capacity=[entry], partition_conf=partition_conf))
    assert record(made, "PartitionName").get("MaxTime") == max_time


def test_the_programs_can_read_back_ten_thousand_nodes_and_any_folder(target, tmp_path):
    made = target("", nodeset(hosts=10_240), state_dir="/var/a b#c")
    install.write_files(tmp_path, render(made))
    found = read_rendered(tmp_path / "slurm.conf")
    assert found.nodes == {f"lab-pod-{index}" for index in range(10_240)}
    assert (found.state_dir, found.bin_dir) == ("/var/a b#c", "/usr/bin")


@pytest.mark.parametrize("text", [None, "", '#: nodes "n[', "#: nodes", '#: nodes "n1"'])
def test_a_missing_or_damaged_render_reads_as_none(tmp_path, text):
    if text is not None:
        (tmp_path / "slurm-tpu.conf").write_text(text)
    assert read_rendered(tmp_path / "slurm.conf") is None
