"""What becomes of a site's settings: kept working, named with their line, or refused."""

from dataclasses import replace
from functools import partial

import pytest

from slurm_tpu.checks import slurm_conf
from slurm_tpu.checks.audit import audit, read_installation
from slurm_tpu.checks.render import plan_render
from slurm_tpu.config.load import parse_config
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import Live, SlurmClient
from slurm_tpu.slurm.render import install, stepmgr
from slurm_tpu.slurm.render.install import render
from slurm_tpu.slurm.version import parse_version
from tests.slurm.configured_site import render_or_refuse
from tests.slurm.sites import config_text, make_target, nodeset, our_conf

SINGLE = nodeset("one", "v6e-8", 2)
POWER = "ResumeProgram=/r SuspendProgram=/s"
FLAT = "- {topology: own, cluster_default: true, flat: true}\n"
TREE = "- {topology: own, cluster_default: true, tree: {switches: [{switch: s, nodes: c1}]}}\n"


@pytest.fixture
def target(tmp_path):
    return partial(make_target, tmp_path)


def said(target):
    """What `render` warns of, with paths cut to their names. `check` must say the same."""
    found = list(slurm_conf.file_hazards(target))
    install.write_files(target.folder, render(target))
    assert set(found) <= set(audit(target.config, read_installation(target.site.path), None))
    lines = (f"{each.level.value} {each.message} -> {each.fix}" for each in found)
    return "\n".join(lines).replace(f"{target.folder}/", "")


def files_to_edit(target):
    return [step.file.rpartition("/")[2] for step in install.manual_steps(target)]


@pytest.mark.parametrize(("version", "width"), [((22, 5), "50"), ((24, 11), "16")])
def test_every_value_that_changes_is_listed_with_slurms_default(target, version, width):
    made = target("ClusterName=lab\nGresTypes=gpu", version=version)
    listed = {change.key: change for change in install.setting_changes(made)}
    written = {line.key for line in our_conf(made).lines} - {"nodename", "partitionname"}
    assert set(map(str.lower, listed)) == written
    olds = [listed[key].old for key in ("ResumeRate", "SuspendRate", "TreeWidth", "Prolog")]
    assert olds == ["300", "60", width, ""]
    assert (listed["GresTypes"].where, listed["TreeWidth"].where) == (f"{made.site.path}:2", "")


@pytest.mark.parametrize(
    ("site", "files"),
    [
        ("", {}),
        ("TopologyPlugin=topology/none", {"topology.conf": "BlockName=old Nodes=c1"}),
        ("SelectType=select/linear", {}),
        ("SelectTypeParameters=CR_CPU,CR_LLN\nSchedulerParameters=bf_busy_nodes", {}),
        ("MaxNodeCount=20", {}),
        ("", {"topology.yaml": FLAT}),
    ],
)
def test_single_hosts_leave_the_topology_alone(target, site, files):
    made = target(f"NodeName=c1\n{site}", SINGLE, files=files, version=(26, 5))
    assert "Topology" not in render(made)["slurm-tpu.conf"]
    assert files_to_edit(made) == ["slurm.conf", "job_submit.lua"]
    assert said(made) == ""


@pytest.mark.parametrize(
    ("site", "files", "edited"),
    [
        ("TopologyPlugin=topology/tree", {}, "topology.conf"),
        ("", {"topology.yaml": TREE}, "topology.yaml"),
        ("PartitionName=DEFAULT Topology=other", {"topology.yaml": FLAT}, "topology.yaml"),
    ],
)
def test_single_hosts_get_a_switch_where_every_node_needs_one(target, site, files, edited):
    assert edited in files_to_edit(target(site, SINGLE, files=files, version=(26, 5)))


@pytest.mark.parametrize(
    ("site", "limit", "param"),
    [
        ("MaxNodeCount=20", "28", "TopoOptional"),
        ("MaxNodeCount=65536", "65536", "TopoOptional"),
        ("MaxNodeCount=20\nTopologyPlugin=topology/tree", "28", None),
        ("MaxNodeCount=2", None, None),
    ],
)
def test_dynamic_nodes_keep_their_room_and_need_no_switch(target, site, limit, param):
    ours = our_conf(target(f"NodeName=c[1-2]\n{site}"))
    assert (ours.get("MaxNodeCount"), ours.get("TopologyParam")) == (limit, param)


@pytest.mark.parametrize(
    ("site", "kept", "states"),
    [
        (f"{POWER}\nSuspendExcStates=CLOUD", "b[1-2]", ""),
        (f"{POWER}\nSuspendExcStates=down,cl\nSuspendExcNodes=c1", "c1,b[1-2]", "down"),
        ("PartitionName=p Nodes=c1 SuspendTime=60", "c1", None),
        ("PartitionName=DEFAULT SuspendTime=60\nPartitionName=p Nodes=b1", "b1", None),
        ("NodeName=d1 SuspendTime=60", "d1", None),
        (f"{POWER}\nPartitionName=p Nodes=c1 SuspendTime=60", None, None),
    ],
)
def test_nodes_that_never_slept_stay_up(target, site, kept, states):
    nodes = "NodeName=c1\nNodeName=DEFAULT State=CLOUD\nNodeName=b[1-2]"
    ours = our_conf(target(f"{nodes}\n{site}"))
    assert (ours.get("SuspendExcNodes"), ours.get("SuspendExcStates")) == (kept, states)


def test_a_suspend_program_alone_never_ran(target):
    assert our_conf(target("SuspendProgram=/s\nSuspendTime=60")).get("SuspendTime") == "INFINITE"


def test_default_lines_neither_limit_a_host_nor_change_when_it_sleeps(target):
    site = "NodeName=DEFAULT SuspendTime=INFINITE\nPartitionName=DEFAULT MaxCPUsPerNode=4"
    ours = our_conf(target(f"{site} PowerDownOnIdle=YES", nodeset(timeouts={"suspend_time": 7})))
    node, partition = ours.line("NodeName"), ours.line("PartitionName")
    assert node.get("SuspendTime") == "7"
    assert (partition.get("MaxCPUsPerNode"), partition.get("PowerDownOnIdle")) == (
        "UNLIMITED",
        "NO",
    )


@pytest.mark.parametrize(
    ("line", "severity", "words"),
    [
        ("SuspendExcStates=CLOUD MaxNodeCount=9", "error", "keeps every TPU up"),
        ("SuspendExcStates=DOWN,DRAIN", "warning", "while it is DOWN or DRAIN"),
        ("SuspendExcNodes=ALL", "error", "keeps lab-pod-[4-7] up"),
        ("SuspendExcNodes=c1:1,lab-pod-[0-5]:4", "error", "keeps lab-pod-[4-5] up"),
        ("SuspendExcParts=other,pod", "error", "remove pod here"),
        ("SuspendExcParts=p\nPartitionName=p Nodes=ALL", "error", "remove p here"),
        ("PartitionName=p Nodes=lab-pod-[4-7] SuspendTime=INFINITE", "error", "past their"),
        ("PartitionName=p Nodes=lab-pod-[4-7] SuspendTime=9999", "warning", "past their"),
        ("SlurmctldParameters=max_powered_nodes=8", "warning", "remove max_powered_nodes"),
        ("SlurmctldParameters=reboot_from_controller", "warning", "RebootProgram"),
        ("AcctGatherEnergyType=acct_gather_energy/ipmi", "warning", "libfreeipmi-dev"),
        ("AcctGatherProfileType=acct_gather_profile/hdf5", "warning", "with HDF5"),
        ("AcctGatherInterconnectType=acct_gather_interconnect/ofed", "warning", "libibmad-dev"),
        ("CliFilterPlugins=syslog,ours", "warning", "that plugin"),
        ("JobContainerType=job_container/tmpfs", "warning", "AutoBasePath=true in job_container"),
        ("NamespaceType=namespace/linux", "warning", "auto_base_path: true in namespace.yaml"),
        ("SwitchType=switch/hpe_slingshot", "warning", "interconnect"),
        ("HealthCheckProgram=/usr/sbin/nhc", "warning", "an nhc.conf for TPU hosts"),
        ("UnkillableStepProgram=/nowhere", "warning", "/nowhere is not copied"),
        ("Epilog=/bin/sh", "warning", "/bin/sh is not copied"),
        ("CliFilterParameters=cli_filter_lua_path=/no.lua", "warning", "/no.lua is not copied"),
        ("UsePAM=1", "warning", "with PAM"),
        ("TLSType=tls/s2n", "warning", "with s2n"),
        ("CommunicationParameters=EnableIPv6,DisableIPv4", "error", "remove DisableIPv4"),
        ("SlurmdUser=slurm", "error", "runs as root"),
        ("AuthType=auth/slurm", "error", "auth.slurm_key_file"),
        ("CredType=cred/slurm", "error", "set CredType=cred/munge"),
    ],
)
def test_a_setting_that_we_cannot_mend_is_named_with_its_line(target, line, severity, words):
    four_static = nodeset(hosts=4, node_count_static=4)
    found = said(target(f"NodeName=c1\n{line}", four_static)).splitlines()
    assert any(text.startswith(f"{severity} slurm.conf:2: ") and words in text for text in found)


def test_harmless_values_of_those_settings_are_not_named(target):
    site = """
        AcctGatherEnergyType=acct_gather_energy/none SwitchType=switch/none UsePAM=0 TmpFS=/a
        JobContainerType=job_container/none CliFilterPlugins=user_defaults,lua SlurmdUser=root
        AuthType=auth/munge CredType=cred/munge PrEpPlugins=prep/script SuspendExcParts=p
        SuspendExcStates=DYNAMIC_NORM,CLOUD SuspendExcNodes=c1 TopologyParam=TopoOptional
        NamespaceType=namespace/tmpfs PluginDir=/b AcctGatherFilesystemType=lustre Prolog=/bin/true
        NodeName=c1
        PartitionName=p Nodes=c1 SuspendTime=INFINITE
        PartitionName=q Nodes=lab-pod-[0-3] SuspendTime=1
    """
    cgroup = "CgroupPlugin=autodetect\nCgroupMountpoint=/sys/fs/cgroup\nConstrainCores=yes"
    files = {"cgroup.conf": cgroup, "job_container.conf": "AutoBasePath=true BasePath=/c"}
    assert said(target(site, files=files)) == ""


def test_a_hook_is_named_with_the_files_that_it_uses_and_hosts_lack(target, tmp_path):
    script = f"#!/bin/sh\n# {tmp_path}/notes\n{tmp_path}/parts.sh {tmp_path}/epilog {tmp_path}/no"
    files = {"prolog": script, "epilog": "", "parts.sh": "", "notes": ""}
    site = f"Prolog={tmp_path}/prolog Epilog={tmp_path}/epilog"
    assert "Prolog=prolog uses parts.sh, which" in said(target(site, files=files))
    mounted = nodeset(container={"mounts": [str(tmp_path)]})
    assert said(target(site, mounted, files=files)) == ""


def test_a_hook_that_slurm_user_cannot_read_is_named(target, tmp_path):
    made = target(f"SlurmUser=nobody HealthCheckProgram={tmp_path}/check", files={"check": ""})
    assert "as the SlurmUser nobody cannot read it" in said(made)


@pytest.mark.parametrize(
    ("retries", "more", "kept", "warned"),
    [(True, "", False, False), (False, "", True, False), (True, "MpiParams=ports=1-9", True, True)],
)
def test_the_guard_applies_enable_stepmgr_only_if_it_must_and_can(
    target, retries, more, kept, warned
):
    made = target(f"SlurmctldParameters=enable_stepmgr {more}")
    made = replace(made, files=replace(made.files, retries_lookups=retries))
    assert our_conf(made).has("SlurmctldParameters", "enable_stepmgr") is kept
    assert any("step manager" in each.fix for each in slurm_conf.file_hazards(made)) is warned


@pytest.mark.parametrize(
    ("version", "found"), [((24, 11), {"#", "cpu#", "r#n#", "ib-#"}), ((25, 11), set())]
)
def test_an_old_salloc_is_known_to_be_in_a_job_by_any_name_of_its_node(target, version, found):
    nodes = "NodeName=cpu[8-10] NodeHostname=r1n[8-10].lab NodeAddr=ib-[8-10]\n"
    made = target(f"{nodes}SlurmctldParameters=enable_stepmgr", version=version)
    made = replace(made, files=replace(made.files, retries_lookups=True))
    assert stepmgr.nesting_hosts(made) == found


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("cgroup.conf", "\nCgroupPlugin=cgroup/v1", "cgroup.conf:2: CgroupPlugin=cgroup/v1"),
        ("cgroup.conf", "CgroupMountpoint=/cgroup", "cgroup.conf:1: CgroupMountpoint=/cgroup"),
        ("gres.conf", "Include gpus.conf", "gpus.conf:1: gres.conf expects /dev/nvidia0"),
        ("plugstack.conf", "\nrequired x.so", "plugstack.conf:2: plugstack.conf requires x.so"),
        ("plugstack.conf", "optional x.so", "plugstack.conf:1: plugstack.conf names x.so"),
        ("plugstack.conf", "include spank.conf", "spank.conf:1: spank.conf requires y.so"),
        ("plugstack.conf", "include sp*.conf", "note plugstack.conf: TPU jobs run without y.so"),
        ("topology.conf", "SwitchName=s Nodes=c1", "topology.conf:1: these switches are unused"),
        ("job_submit.lua", "function slurm_job_submit() end", "job_submit.lua: this script is"),
    ],
)
def test_the_files_beside_slurm_conf_are_read_too(target, name, text, finding):
    files = {name: text, "gpus.conf": "Name=gpu File=/dev/nvidia0", "spank.conf": "required y.so"}
    assert finding in said(target("NodeName=c1", files=files))


@pytest.mark.parametrize(
    ("site", "finding"),
    [
        ("AuthType=auth/slurm\nCredType=cred/slurm", ""),
        ("AuthType=auth/slurm", "set CredType=cred/slurm"),
        ("", "remove auth from the config, or set auth.munge_key_file instead"),
    ],
)
def test_a_slurm_key_needs_auth_slurm(target, site, finding):
    found = said(target(site, auth={"slurm_key_file": "/keys/slurm.key"}))
    assert found.partition(" -> ")[2] == finding


@pytest.mark.parametrize(
    ("site", "finding"),
    [
        ("", ""),
        ("AuthType=auth/slurm\nCredType=cred/slurm", ""),
        ("AuthType=auth/slurm", "set CredType=cred/slurm"),
        ("AuthType=auth/none", "set AuthType=auth/munge"),
    ],
)
def test_with_no_auth_the_kind_of_key_follows_the_site(target, site, finding):
    assert said(target(site, auth=None)).partition(" -> ")[2] == finding


def test_autodetect_is_turned_off_for_our_nodes_alone(target):
    made = target("", files={"gres.conf": "AutoDetect=nvml\n"})
    assert render(made)["slurm-tpu-gres.conf"].endswith("\nNodeName=lab-pod-[0-7] AutoDetect=off\n")
    assert "gres.conf" in files_to_edit(made)


def test_our_gres_file_stays_while_gres_conf_includes_it(target):
    made = target("", files={"gres.conf": "Include slurm-tpu-gres.conf\n"})
    assert "NodeName" not in render(made)["slurm-tpu-gres.conf"]
    assert "gres.conf" not in files_to_edit(made)


def test_autodetect_on_the_sites_cloud_nodes_is_named_as_our_line_would_stop_slurmctld(target):
    made = target("NodeName=gpu1 State=CLOUD", files={"gres.conf": "AutoDetect=nvml\n"})
    assert "slurm-tpu-gres.conf" not in render(made)
    assert said(made).startswith("error gres.conf:1: AutoDetect covers cloud nodes")


@pytest.mark.parametrize(
    ("site", "files", "message"),
    [
        ("\nSelectType=select/linear", {}, "slurm.conf:2: .* set SelectType=select/cons_tres"),
        ("TopologyPlugin=topology/ring", {}, "slurm.conf:1: .* topology.yaml"),
        ("", {"topology.conf": "BlockName=b Nodes=c1"}, "topology.conf:1: .* only SwitchName"),
        ("PowerAction=up Program=/up\nResumeProgram=up", {}, "slurm.conf:2: .* PowerAction"),
    ],
)
def test_check_gives_the_reason_that_render_refuses(target, site, files, message):
    slurm = {"controller": "ctl:6817", "topology": "tree"}
    made = target(site, files=files, version=(26, 5), slurm=slurm)
    with pytest.raises(UsageError, match=message) as refusal:
        render_or_refuse(made)
    live = Live("SLURM_VERSION = 26.05.1", "", "")
    (found,) = audit(made.config, read_installation(made.site.path), live)
    assert found.level == "error"
    assert f"{found.message}; {found.fix}" in str(refusal.value)


def test_select_linear_keeps_slices_whole_before_24_05(target):
    assert said(target("SelectType=select/linear", version=(23, 11))) == ""


@pytest.mark.parametrize("release", ["25.11.0", "slurm 25.11.2", "25.11.1-1"])
def test_releases_that_lose_a_nodes_switch_are_barred(tmp_path, release):
    with pytest.raises(UsageError, match=r"upgrade to 25\.11\.3"):
        parse_version(release)
    live = Live(f"SLURM_VERSION = {release}", "", "")
    (found,) = audit(parse_config(config_text()), read_installation(tmp_path / "slurm.conf"), live)
    assert "upgrade to 25.11.3" in found.message


@pytest.mark.parametrize("release", ["25.11", "25.11.3", "25.11.10"])
def test_later_ones_are_not(release):
    assert parse_version(release) == (25, 11)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("PartitionName=pod", "slurm.conf:1: the partition pod has the name of a nodeset"),
        ("NodeName=lab-pod-[6-9]", r"already declares lab-pod-\[6-7\]"),
        ("\nNodeName=n[2-1]", "slurm.conf:2: bad hostlist"),
        ("TopologyPlugin=topology/block", "topology.yaml"),
    ],
)
def test_what_slurm_could_not_run_is_refused(target, site, message):
    with pytest.raises(UsageError, match=message):
        render_or_refuse(target(site))


@pytest.mark.parametrize(("topology", "refused"), [("auto", False), ("block", True)])
def test_blocks_never_stop_an_old_slurmd_that_is_up(target, tmp_path, mocker, topology, refused):
    made = target("", version=(26, 5), slurm={"controller": "ctl:6817", "topology": topology})
    (tmp_path / "serializer_yaml.so").touch()
    client = mocker.Mock(SlurmClient)
    client.run.return_value = f"PluginDir = {tmp_path}"
    client.site.side_effect = SlurmError("not asked")
    client.node_rows.return_value = [
        ["old", "24.11.5", "idle"],
        ["new", "26.05.1", "idle"],
        ["off", "24.11.5", "idle+powered_down"],
        ["never", "N/A", "unknown"],
    ]
    plan = plan_render(made, tmp_path / "slurm-tpu.yaml", tmp_path, client, force=False)
    said = str(plan.refusal or [each.message for each in plan.findings])
    assert "the slurmd of old is older" in said
    assert (bool(plan.refusal), bool(plan.files), plan.target.blocks) == (
        refused,
        not refused,
        refused,
    )
