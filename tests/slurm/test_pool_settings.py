"""What `render` writes and says for pools and for billing, from the files alone."""

import json

import pytest

from slurm_tpu.checks.slurm_conf import file_hazards
from slurm_tpu.cli.main import main
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.render.install import render, setting_changes
from tests.slurm.configured_site import pooled, render_or_refuse
from tests.slurm.sites import config_text, make_target, nodeset, our_conf

POOLS = {"big": 32}
POD = pooled("pod", "v6e-16", 8)
DATABASE = "AccountingStorageType=accounting_storage/slurmdbd\n"
BILLING = {"controller": "ctl:6817", "billing": True}


def findings(target):
    return [(each.level, f"{each.message}; {each.fix}") for each in file_hazards(target)]


def billed(folder, site="", version=(24, 11), prices=None, **more):
    pod = nodeset(**{"capacity": ["on_demand"], **more})
    options = {"version": version, "slurm": BILLING, "prices": prices or {}}
    return make_target(folder, DATABASE + site, pod, **options)


@pytest.mark.parametrize(
    ("version", "parameters"),
    [((24, 11), "bf_window=60,bf_licenses"), ((26, 5), "bf_window=60,requeue_delay=5,bf_licenses")],
)
def test_the_sites_licenses_and_parameters_stay_and_both_changes_are_listed(
    tmp_path, version, parameters
):
    site = "Licenses=a:1,a:1;b\nSchedulerParameters=bf_window=60"
    target = make_target(tmp_path, site, POD, version=version, pools=POOLS)
    wanted = {"Licenses": "a:1,a:1;b,tpu-pool-big:32", "SchedulerParameters": parameters}
    assert {key: our_conf(target).get(key) for key in wanted} == wanted
    assert wanted.items() <= {each.key: each.new for each in setting_changes(target)}.items()


def test_a_pool_that_is_no_nodesets_whole_capacity_list_changes_nothing(tmp_path):
    def files(first_entry, **more):
        pod = nodeset(capacity=[first_entry, "spot"])
        return render(make_target(tmp_path, "Licenses=a", pod, **more))

    assert files({"kind": "on_demand", "pool": "big"}, pools=POOLS) == files("on_demand")


def test_a_license_of_the_sites_with_our_name_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"slurm\.conf:1: .*tpu-pool-big"):
        render_or_refuse(make_target(tmp_path, "Licenses=a,tpu-pool-big:4", POD, pools=POOLS))


@pytest.mark.parametrize(
    ("site", "conf", "severity", "fix"),
    [
        ("", {}, "note", "DefaultTime"),
        ("", {"MaxTime": "2-0"}, "note", "bf_window=2880"),
        ("", {"DefaultTime": "60", "MaxTime": "2-0"}, "note", "bf_window=2880"),
        ("", {"MaxTime": "40-0"}, "note", "30 days"),
        ("SchedulerParameters=bf_window=30", {"DefaultTime": "60"}, "note", "bf_window=60"),
        ("PartitionName=fast Nodes=lab-pod-[0-3]", {"MaxTime": "60"}, "note", "fast"),
        ("SchedulerType=sched/builtin", {}, "warning", "sched/backfill"),
        ("", {"DefaultTime": "60"}, None, ""),
        ("PartitionName=DEFAULT MaxTime=1-0", {}, None, ""),
        ("SchedulerParameters=bf_window=2880", {"MaxTime": "2-0"}, None, ""),
    ],
)
def test_what_keeps_backfill_from_planning_is_named(tmp_path, site, conf, severity, fix):
    found = findings(make_target(tmp_path, site, POD | {"partition_conf": conf}, pools=POOLS))
    assert [(level, fix in text) for level, text in found] == ([(severity, True)] if fix else [])


def test_a_nodeset_that_static_slices_crowd_out_is_warned_of(tmp_path):
    static = pooled("fixed", "v6e-8", 0, node_count_static=3)
    found = dict(findings(make_target(tmp_path, "", POD, static, pools=POOLS)))
    assert "pools.big.chips" in found["warning"]


def test_a_note_is_no_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "slurm.conf").write_text("ClusterName=lab\n")
    (tmp_path / "slurm-tpu.yaml").write_text(config_text(POD, pools=POOLS))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.delenv("SLURM_TPU_CONFIG", raising=False)
    assert main(["render", "--json", "--slurm-version", "24.11"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (len(report["notes"]), report["warnings"]) == (1, [])


@pytest.mark.parametrize(
    ("options", "weights", "severity"),
    [
        ({}, "GRES/tpu=270", None),
        ({"zone": "europe-west4-a"}, "GRES/tpu=297", None),
        ({"capacity": ["spot", "on_demand"], "prices": {"v6e": {"spot": 1}}}, "GRES/tpu=270", None),
        (
            {
                "capacity": ["spot", {"kind": "on_demand", "max_slices": 0}],
                "prices": {"v6e": {"spot": {"us-east5": 1.4, "europe-west4": 1.78}}},
            },
            "GRES/tpu=140",
            None,
        ),
        ({"capacity": ["spot"], "prices": {"v6e": {"spot": 0.955}}}, "GRES/tpu=95.5", None),
        ({"capacity": ["spot", "on_demand"]}, "GRES/tpu=270", "warning"),
        ({"node_conf": {"Gres": "tpu:1"}}, "Node=1080", None),
        (
            {"capacity": ["spot"], "partition_conf": {"TRESBillingWeights": "CPU=1"}},
            "CPU=1",
            "note",
        ),
        ({"site": "PartitionName=DEFAULT TRESBillingWeights=CPU=2"}, "GRES/tpu=270", "note"),
        ({"site": "PartitionName=fast Nodes=lab-pod-[0-3]"}, "GRES/tpu=270", "warning"),
        (
            {"site": "PartitionName=fast Nodes=lab-pod-[0-3] TRESBillingWeights=gres/tpu=270"},
            "GRES/tpu=270",
            None,
        ),
        ({"site": "PriorityType=priority/basic"}, "GRES/tpu=270", "warning"),
        ({"version": (22, 5)}, "GRES/tpu=270", "warning"),
    ],
)
def test_a_partition_is_billed_its_dearest_price_or_the_admin_is_told(
    tmp_path, options, weights, severity
):
    target = billed(tmp_path, **options)
    (partition,) = our_conf(target).records("PartitionName")
    assert partition.get("TRESBillingWeights") == weights
    assert [level for level, _ in findings(target)] == ([severity] if severity else [])


def test_the_sites_tres_stay(tmp_path):
    target = billed(tmp_path, "AccountingStorageTRES=gres/gpu")
    assert our_conf(target).get("AccountingStorageTRES") == "gres/gpu,gres/tpu"


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"site": "AccountingStorageType=accounting_storage/none"}, "accounting_storage/slurmdbd"),
        ({"capacity": ["spot"]}, "prices.v6e.spot"),
        ({"zone": "asia-northeast1-b"}, "prices.v6e.on_demand.asia-northeast1"),
    ],
)
def test_billing_that_cannot_work_is_refused_with_the_fix(tmp_path, options, fix):
    with pytest.raises(UsageError, match=fix):
        render_or_refuse(billed(tmp_path, **options))
