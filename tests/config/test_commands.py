"""The commands that need neither the cloud nor Slurm."""

import json

import pytest

from slurm_tpu.config.load import load_config, parse_config
from slurm_tpu.config.model import Auth, Tier
from slurm_tpu.slurm.site_conf import notes
from tests.config.builders import HOME, ONE_VM, text_of

INIT = ("init", "--project", "p", "--zone", "us-east5-b", "--type", "V5E-16", "--image", "w:1")


def test_init_writes_a_valid_config_that_is_not_yet_opted_in(cli):
    config = parse_config(cli(*INIT, "--slices", 3, "--capacity", "spot,on-demand").out)
    (nodeset,) = config.nodesets
    assert not config.tpu
    assert (nodeset.accelerator.name, nodeset.node_count) == ("v5litepod-16", 12)
    assert [entry.kind for entry in nodeset.capacity] == [Tier.SPOT, Tier.ON_DEMAND]


@pytest.mark.parametrize(
    ("conf", "nodes", "name"),
    [
        ("ClusterName=Big_Lab", "", "big-lab"),
        ("Include name.conf", "", "included"),
        ("ClusterName=lab", "lab-pod-[0-3]", "lab"),
        ("ClusterName=lab", "tpu-pod-[0-3]", "tpu"),
        ("ClusterName=9lives", "", "tpu"),
        (f"ClusterName={'x' * 40}", "", "tpu"),
        ("Include gone.conf", "", "tpu"),
    ],
)
def test_init_names_nodes_after_the_cluster_where_it_can(
    cli, saved, monkeypatch, conf, nodes, name
):
    monkeypatch.setenv("SLURM_CONF", str(saved(conf, "slurm.conf")))
    saved("ClusterName=included", "name.conf")
    if nodes:
        others = dict.fromkeys(("state_dir", "log_dir", "bin_dir", "placeholder_address"), "x")
        saved("\n".join(notes({"nodes": nodes, **others})), "slurm-tpu.conf")
    config = parse_config(cli(*INIT).out)
    assert (config.cluster_name, config.slurm.controller) == (name, ())
    assert parse_config(cli(*INIT, "--cluster-name=mine").out).cluster_name == "mine"


def test_init_finds_slurms_commands(cli, saved, monkeypatch):
    scontrol = saved("", "my bin/scontrol")
    monkeypatch.setenv("PATH", str(scontrol.parent))
    assert parse_config(cli(*INIT).out).slurm.bin_dir == "/usr/bin"
    scontrol.chmod(0o755)
    assert parse_config(cli(*INIT).out).slurm.bin_dir == str(scontrol.parent)


def test_init_keeps_a_users_text_as_text(cli):
    config = parse_config(cli(*INIT, "--munge-key-file", '/a #b"', "--controller", "[::1]:7").out)
    assert (config.auth.munge_key_file, config.slurm.controller) == ('/a #b"', ("[::1]:7",))


@pytest.mark.parametrize(
    ("flags", "auth"),
    [
        ((), Auth()),
        (
            ("--munge-key-secret", "munge"),
            Auth(munge_key_secret="projects/p/secrets/munge/versions/latest"),
        ),
        (
            ("--slurm-key-secret", "k"),
            Auth(slurm_key_secret="projects/p/secrets/k/versions/latest"),
        ),
        (("--slurm-key-file", "/keys/slurm.key"), Auth(slurm_key_file="/keys/slurm.key")),
    ],
)
def test_init_writes_the_auth_key_that_was_asked_for(cli, flags, auth):
    assert parse_config(cli(*INIT, *flags).out).auth == auth


@pytest.mark.parametrize(
    ("given", "shares"),
    [
        ((), [("ctl", "/home", "/home")]),
        (
            ("nas:/homes:/home", "[fd00::2]:/a #b"),
            [("nas", "/homes", "/home"), ("[fd00::2]", "/a #b", "/a #b")],
        ),
        (("gs://runs:/runs",), [("", "runs", "/runs")]),
    ],
)
def test_init_gives_a_share_and_says_when_it_chose_it(cli, given, shares):
    result = cli(*INIT, "--controller", "ctl", *(f"--share={each}" for each in given))
    found = parse_config(result.out).nodesets[0].network_storage
    assert [(each.server_ip, each.remote_mount, each.local_mount) for each in found] == shares
    assert ("--share" in result.err) == (not given)


def test_what_init_writes_needs_only_its_route_out(cli, saved):
    text = cli(*INIT, "--enable").out
    result = cli("check", "--offline", "--config", saved(text + "    egress: nat\n"))
    assert "errors: 0, warnings: 0" in result.out
    assert "secret" not in (text + cli("check", "--offline", "--config", saved(text)).out).lower()


def test_init_writes_a_flex_start_entry(cli):
    text = cli(*INIT, "--capacity", "spot,flex-start", "--max-run-duration", "2h").out
    assert [entry.max_run_duration for entry in parse_config(text).nodesets[0].capacity] == [
        0,
        7200,
    ]


def written(cli, *flags):
    """The pools, and each nodeset's slices and its entries' pools."""
    config = parse_config(cli(*INIT, *flags).out)
    return {name: pool.chips for name, pool in config.pools.items()}, {
        each.name: (each.node_count // each.accelerator.hosts, *(r.pool for r in each.capacity))
        for each in config.nodesets
    }


TWO = ("--type", "v5e-8", "--nodeset", "a,b")
BIG = ("--reservation", "big")


@pytest.mark.parametrize(
    ("flags", "pools", "nodesets"),
    [
        (("--type", "v6e-8,v5litepod-16"), {}, {"v5litepod-16": (1, ""), "v6e-8": (1, "")}),
        (("--type", "v4-8", "--nodeset", "x"), {}, {"x-v5litepod-16": (1, ""), "x-v4-8": (1, "")}),
        ((*TWO, *BIG, "--chips", 44), {"big": 44}, {"a": (2, "big"), "b": (5, "big")}),
        ((*TWO, *BIG), {"big": 16}, {"a": (1, "big"), "b": (2, "big")}),
        ((*TWO, *BIG, "--slices", 3), {"big": 48}, {"a": (3, "big"), "b": (3, "big")}),
        (
            (*TWO, *BIG, "--chips", 32, "--slices", 3),
            {"big": 32},
            {"a": (2, "big"), "b": (3, "big")},
        ),
        (
            (*TWO, "--reservation", "projects/o/reservations/R1", "--capacity", "reserved,spot"),
            {"r1": 16},
            {"a": (1, "r1", ""), "b": (2, "r1", "")},
        ),
        (
            ("--chips", 32, "--capacity", "spot,on_demand"),
            {"shared": 32},
            {"v5litepod-16": (2, "shared", "shared")},
        ),
        ((*BIG, "--capacity", "reservation"), {}, {"v5litepod-16": (1, "")}),
    ],
)
def test_init_writes_a_nodeset_for_each_type_and_their_pool(cli, flags, pools, nodesets):
    assert written(cli, *flags) == (pools, nodesets)


def test_init_asks_for_a_check_only_of_a_size_that_it_chose(cli):
    assert "--chips" in cli(*INIT, *TWO, *BIG).err
    assert cli(*INIT, *TWO, *BIG, "--chips", 64, "--share", "nas:/home").err == ""


@pytest.mark.parametrize(
    "flags",
    [
        ("--zone", "us-east5-a"),
        ("--capacity", "spot", "--capacity", "on_demand"),
        ("--nodeset", "a", "--nodeset", "b"),
        ("--slurm-key-secret", "a", "--slurm-key-secret", "b"),
    ],
)
def test_init_says_when_a_flag_replaces_an_earlier_one(cli, flags):
    result = cli(*INIT, *flags)
    assert (result.status, result.out) == (0, cli(*INIT, *flags[-2:]).out)
    assert flags[0] in result.err


def test_init_writes_only_where_out_says(cli, tmp_path):
    path = tmp_path / "new"
    assert "was not written" in cli(*INIT, "--config", path).err
    assert cli("init", "--schema", "--out", path).status == 0
    assert path.read_text() == cli("init", "--schema").out


def test_init_overwrites_only_when_forced(cli, saved):
    path = saved("mine")
    assert cli(*INIT, "--out", path).status == 2
    assert path.read_text() == "mine"
    assert cli(*INIT, "--out", path, "--force", "--enable").status == 0
    assert load_config(path).tpu


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("init", "--zone", "z"), "init needs --project, --type, --image"),
        ((*INIT, "--zone", "us-east5"), "--zone: 'us-east5' is not a zone"),
        ((*INIT, "--nodeset", "a\ntpu: true"), "--nodeset: 'a\\ntpu: true' cannot be"),
        ((*INIT, "--slices", "-1"), "--slices: must be at least 1"),
        ((*INIT, "--capacity", "flex_start"), "--max-run-duration: is required"),
        ((*INIT, "--max-run-duration", "1h"), "applies only to --capacity flex_start"),
        ((*INIT, "--slurm-key-file", "slurm.key"), "--slurm-key-file: 'slurm.key' is not an abs"),
        ((*INIT, "--slurm-key-secret", ""), "--slurm-key-secret: is empty"),
        ((*INIT, "--type", "v6e-3"), "--type: 'v6e-3' is not a known TPU type"),
        ((*INIT, "--share", "/home"), "--share: "),
        ((*INIT, "--share", "gs://runs"), "--share: "),
        ((*INIT, "--share", "nas:/home:home"), "--share: "),
        ((*INIT, "--share", "a b:/home"), "--share: "),
        ((*INIT, "--share", "a:/home", "--share", "b:/home"), "--share: "),
        ((*INIT, "--share", "gs://b:/b", "--munge-key-file", "/b/k"), "--munge-key-file: "),
        ((*INIT, "--project", "p\ntpu: ["), "--project: "),
        ((*INIT, "--chips", "8"), "--chips: must be at least 16"),
        ((*INIT, "--chips", "900000"), "--chips: "),
        ((*INIT, "--chips", "0"), "--chips: must be at least 1"),
        ((*INIT, "--type", "v6e-8", *BIG), "--reservation: "),
        ((*INIT, *TWO, "--nodeset", "c"), "--nodeset: "),
        ((*INIT, "--type", "v6e-8", "--nodeset", "a,a"), "--nodeset: "),
    ],
)
def test_init_names_the_flag_at_fault(cli, words, message):
    result = cli(*words)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_nodesets_gives_the_modules_outputs(cli, saved):
    path = saved(text_of(preemptible=True, service_account="a@b.c", node_conf={"CPUs": 2}))
    (outputs,) = json.loads(cli("nodesets", "--json", "--config", path).out)
    assert outputs["nodeset_name"] == "pod"
    assert outputs["service_account"] == {"email": "a@b.c", "scopes": []}
    assert (outputs["nodes"], outputs["hosts_per_slice"], outputs["cpus"]) == (
        "lab-pod-[0-7]",
        4,
        2,
    )
    expected = {
        "node_type": "v6e-16",
        "accelerator_config": {"version": "V6E", "topology": "4x4"},
        "project_id": "mine",
        "preemptible": True,
        "reserved": False,
        "preserve_tpu": True,
        "node_count_static": 0,
        "enable_public_ip": False,
    }
    assert {key: outputs["nodeset"][key] for key in expected} == expected
    row = cli("nodesets", "--config", path).out.splitlines()[1]
    assert row.split()[:4] == ["pod", "v6e-16", "us-east5-b", "preemptible"]


def test_nodesets_shows_pools_and_warm_slices(cli, saved):
    warm = {"slices": 1, "during": "Mon-Fri 08:00-19:00"}
    entry = {"kind": "spot", "pool": "big"}
    path = saved(text_of({"pools": {"big": 32}}, capacity=[entry], keep_warm=warm))
    row = cli("nodesets", "--config", path).out.splitlines()[1]
    assert all(fact in row for fact in ("big", warm["during"]))
    (outputs,) = json.loads(cli("nodesets", "--json", "--config", path).out)
    assert outputs["nodeset"]["capacity"][0]["pool"] == "big"
    assert outputs["nodeset"]["keep_warm"]["slices"] == 1


def test_nodesets_stays_legible_on_a_narrow_terminal(cli, saved, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    shown = cli("nodesets", "--config", saved(text_of())).out
    assert all(whole in shown for whole in ("us-east5-b", "648000", "lab-pod-[0-7]"))


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        (text_of(preserve_tpu=True), "preserve_tpu cannot apply to a pod"),
        (text_of(**ONE_VM, spot=True, preserve_tpu=True), "preserve_tpu cannot apply to spot"),
        (text_of({"tpu": False}), "set tpu: true"),
        (text_of(docker_image="", tf_version="2.14.0"), "the default image is old"),
        (text_of(node_count_dynamic_max=0), "it has no nodes"),
        (text_of(capacity=[{"kind": "spot", "max_slices": 1}]), "allows 1 slices"),
        (text_of(capacity=[{"kind": "spot", "queued": True}] * 2), "may wait 20m in all"),
        (text_of(data_disks=["data"]), "disk data is attached read-only"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_offline_remarks_do_not_fail_the_check(cli, saved, text, remark):
    result = cli("check", "--offline", "--config", saved(text))
    assert result.status == 0
    assert remark in result.out


PLAIN = ONE_VM | {"egress": "nat", "network_storage": [HOME]}


@pytest.mark.parametrize(
    ("top", "change", "fix"),
    [
        ({"auth": {"munge_key_secret": "k"}}, {}, "rotate the key"),
        ({"auth": {"slurm_key_secret": "k"}}, {}, "rotate the key"),
        ({}, {"service_account": "default"}, "slurm-worker@mine"),
        ({}, {"service_account": "12-compute@developer.gserviceaccount.com"}, "slurm-worker@mine"),
        ({}, {"network_storage": []}, "network_storage"),
        ({}, {"network_storage": [HOME | {"mount_options": "rw,ro,hard"}]}, "network_storage"),
        ({}, {"container": {"mounts": ["/home:ro"]}}, "network_storage"),
        ({}, {"network_storage": [], "container": {"mounts": ["/tmp/scratch"]}}, "network_storage"),
    ],
)
def test_an_unsafe_setting_draws_a_warning_with_its_fix(cli, saved, top, change, fix):
    result = cli("check", "--offline", "--json", "--config", saved(text_of(top, **PLAIN | change)))
    (found,) = [each for each in json.loads(result.out)["findings"] if each["level"] == "warning"]
    assert result.status == 0
    assert fix in found["fix"]


@pytest.mark.parametrize("auth", [None, {}, {"munge_key_file": "/home/munge.key"}])
def test_a_plain_config_draws_no_remark(cli, saved, auth):
    path = saved(text_of({"tpu": True, "auth": auth}, **PLAIN))
    report = json.loads(cli("check", "--offline", "--json", "--config", path).out)
    assert report["ok"]
    assert [finding["level"] for finding in report["findings"]] == ["ok"]


def test_a_broken_config_fails_the_check_with_every_problem(cli, saved):
    path = saved(text_of(zone="here", node_count_dynamic_max=6))
    result = cli("check", "--offline", "--json", "--config", path)
    report = json.loads(result.out)
    assert (result.status, report["ok"], len(report["findings"])) == (2, False, 2)
    assert f"{path}:7: nodesets[0].zone" in result.err


def test_offers_lists_nothing_without_the_opt_in(cli, saved):
    result = cli("offers", "--json", "--config", saved(text_of()))
    assert (result.status, json.loads(result.out)) == (0, [])
    assert "tpu: true" in result.err
