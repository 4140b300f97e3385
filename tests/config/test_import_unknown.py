"""`import` works a value out or refuses it, and never takes an unknown one as unset."""

import json

import pytest
import yaml

from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.importers.expressions import BLUEPRINT, Scope, Unknown
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Tier
from tests.config.builders import SAMPLES

VARS = {"shape": "4x4", "none": "", "n": "2", "on": "True", "v": "2.10", "map": {"a": ["x", "y"]}}
UNKNOWN = "$(lookup(vars.map, vars.key))"
TFVARS = (SAMPLES / "cluster.tfvars").read_text()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('$(vars.shape != "" ? vars.shape : "2x2")', "4x4"),
        ('$(vars.none != "" ? vars.none : "2x2")', "2x2"),
        ('$(vars.n > 2 ? "a" : vars.n == 2 ? "b)" : other.output)', "b)"),
        ("$(1 + vars.n * (7 - 2 - 1) / 2)", "5"),
        ("$(vars.on == true || !vars.on && false)", "true"),
        ('$(vars.map["a"][1])-$(vars.map.a.0)$(vars.none)', "y-x"),
        ("$(vars.on ? [vars.shape, 1] : [])", ["4x4", "1"]),
        ("$(!vars.on ? 1 : null)", None),
        ("\\$(date) ${HOME}", "$(date) ${HOME}"),
    ],
)
def test_an_expression_is_worked_out(text, value):
    assert Scope(BLUEPRINT, VARS).value(text) == value


@pytest.mark.parametrize(
    "text",
    [
        *("$(vars.missing)", "$(other.output)", "$(max(1, 2))", "((var.n))", "$(vars.n", "$()"),
        *("$(vars.n / 0)", "$(3 / 2)", "$(1.5)", "$(vars.shape ? 1 : 2)", "$(vars.v == 2.1)"),
        *('$("${vars.n}")', "a$(vars.map)", "$(vars.map.a[2])", "$([for x in vars.map: x])"),
        '$(vars.v == "2.1")',
        "$(" + "(" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_worked_out_is_unknown(text):
    with pytest.raises(Unknown):
        Scope(BLUEPRINT, VARS).value(text)


@pytest.fixture
def run(cli, saved):
    """Imports a sample blueprint, with changes to its variables and to its modules by id."""

    def run(sample, *flags, variables=None, more=(), **changes):
        document = yaml.safe_load((SAMPLES / sample).read_text())
        document["vars"] |= variables or {}
        modules = document["deployment_groups"][0]["modules"]
        for module in (each for each in modules if each["id"] in changes):
            change = dict(changes[module["id"]])
            module["use"] = change.pop("use", module.get("use"))
            module["settings"] = module.get("settings", {}) | change
        modules += more
        image = ("--image", "w:1") if sample == "machines.yaml" else ()
        return cli("import", saved(yaml.safe_dump(document)), *image, *flags)

    return run


def pod_of(result):
    assert result.status == 0, result.err
    return parse_config(result.out).nodesets[-1]


def test_a_conditional_topology_gives_one_whole_slice(run):
    settings = {
        "machine_type": "ct6e-standard-4t",
        "accelerator_topology": '$(vars.shape != "" ? vars.shape : "2x2")',
    }
    for shape, expected in (("4x4", "v6e-16"), ("", "v6e-4")):
        result = run("machines.yaml", variables={"shape": shape}, big_pod=settings)
        assert pod_of(result).accelerator.name == expected


@pytest.mark.parametrize(
    ("sample", "module", "key"),
    [
        (sample, module, key)
        for sample, module, keys in [
            ("machines.yaml", "big_pod", "machine_type accelerator_topology enable_spot_vm name"),
            ("machines.yaml", "big_pod", "reservation_name dws_flex node_count_dynamic_max zones"),
            ("machines.yaml", "big_pod", "metadata labels network_storage enable_public_ips"),
            ("machines.yaml", "net", "network_name subnetwork_name"),
            ("machines.yaml", "training", "partition_conf is_default suspend_time"),
            ("machines.yaml", "controller", "slurm_cluster_name enable_default_mounts"),
            ("blueprint.yaml", "big", "preemptible reserved tf_version docker_image data_disks"),
            ("blueprint.yaml", "datasets", "local_mount mount_options"),
        ]
        for key in keys.split()
    ],
)
def test_an_unknown_setting_stops_the_import(run, sample, module, key):
    result = run(sample, **{module: {key: UNKNOWN}})
    assert (result.status, result.out) == (2, "")
    assert f"--var {module}.{key}=" in result.err


def test_a_flag_supplies_an_unknown_setting(run):
    settings = {"accelerator_topology": UNKNOWN, "tags": UNKNOWN}
    flags = ("--var", "big_pod.accelerator_topology=2x2x2", "--var", "big_pod.tags=[a, b]")
    pod = pod_of(run("machines.yaml", *flags, big_pod=settings))
    assert (pod.accelerator.name, pod.tags) == ("tpu7x-16", ("lab", "a", "b"))
    assert run("machines.yaml", "--var", "misspelt.tags=a").status == 2


def test_a_blank_variable_must_be_given_if_only_as_empty(run):
    changes = {"variables": {"held": None}, "big_pod": {"reservation_name": "$(vars.held)"}}
    assert "--var held=" in run("machines.yaml", **changes).err
    assert (
        pod_of(run("machines.yaml", "--var", 'held=""', **changes)).capacity[0].kind
        is Tier.ON_DEMAND
    )
    assert "--var held=" in run("machines.yaml", big_pod=changes["big_pod"]).err
    assert run("machines.yaml", variables={"enable_spot_vm": None}).status == 2


def test_an_empty_setting_outranks_the_variable_of_its_name(run):
    result = run(
        "machines.yaml", variables={"reservation_name": "r"}, big_pod={"reservation_name": ""}
    )
    assert pod_of(result).capacity[0].kind is Tier.ON_DEMAND


def test_an_unknown_value_that_is_not_carried_does_no_harm(run):
    unused = {"id": "other", "source": "m/vpc", "settings": {"network_name": UNKNOWN}}
    result = run(
        "machines.yaml",
        more=[unused],
        net={"subnetworks": [{"subnet_name": "a", "subnet_ip": UNKNOWN}]},
        cpus={"node_count_static": UNKNOWN},
        big_pod={"startup_script": UNKNOWN, "instance_image": UNKNOWN},
    )
    assert pod_of(result) == pod_of(run("machines.yaml"))
    assert "startup_script" in result.err


@pytest.mark.parametrize(
    ("kind", "change", "output", "value"),
    [
        (
            "service-account",
            {"service_account_email": "$(x.service_account_email)"},
            "service_account_email",
            "a@b.c",
        ),
        ("service-account", {"use": ["net", "x"]}, "service_account_email", "a@b.c"),
        ("own-network", {"use": ["x"]}, "subnetwork_self_link", "own-subnet"),
        ("filestore", {"use": ["net", "x"]}, "server_ip", "10.9.9.9"),
        ("filestore", {"network_storage": ["$(x.network_storage)"]}, "server_ip", "10.9.9.9"),
        ("nfs-server", {"network_storage": "$(x.network_storage)"}, "server_ip", "10.9.9.9"),
        ("managed-lustre", {"use": ["net", "x"]}, "server_ip", "10.9.9.9"),
        ("cloud-storage-bucket", {"use": ["net", "x"]}, "gcs_bucket_name", "own-bucket"),
    ],
)
def test_what_only_a_deployment_knows_is_a_line_to_fill_in(run, kind, change, output, value):
    changes = {
        "more": [{"id": "x", "source": f"modules/{kind}"}],
        "cpus": {"machine_type": "ct6e-standard-1t"} | change,
    }
    left = run("machines.yaml", **changes)
    assert left.status == 2
    with pytest.raises(ConfigError):
        parse_config(left.out)

    given = run("machines.yaml", "--var", f"x.{output}={value}", **changes)
    assert given.status == 0
    assert parse_config(given.out) == parse_config(left.out.replace(f"$(x.{output})", value))


def test_a_filestore_keeps_its_export_and_its_place(run):
    flags = ("--var", "homes.server_ip=10.9.9.9")
    result = run("blueprint.yaml", *flags, small_tpu_nodeset_one={"service_account_email": None})
    (home,) = [each for each in pod_of(result).network_storage if each.local_mount == "/home"]
    assert (home.server_ip, home.remote_mount) == ("10.9.9.9", "/nfsshare")


def test_tfvars_may_have_expressions(cli, saved):
    text = TFVARS.replace("= 8", "= 2 * 4").replace("= true", "= 1 < 2 ? true : false")
    text += 'login_nodes = [for name in ["a"] : name]\n'
    assert (
        cli("import", saved(text, "a.tfvars")).out == cli("import", saved(TFVARS, "b.tfvars")).out
    )


@pytest.mark.parametrize(
    "text",
    [
        TFVARS + "disable_default_mounts = var.bare\n",
        TFVARS + 'create_network = "%{ if true }true%{ endif }"\n',
        TFVARS + 'nodeset = [{ nodeset_name = "a", machine_type = lower("CT6E-standard-4t") }]\n',
        TFVARS + 'nodeset = [for name in ["a"] : { nodeset_name = name }]\n',
        TFVARS.replace("suspend_time = 120", "default = var.first"),
    ],
    ids=lambda _: "",
)
def test_an_unknown_value_in_tfvars_stops_the_import(cli, saved, text):
    result = cli("import", saved(text, "c.tfvars"))
    assert (result.status, result.out) == (2, "")


def to_fix(result):
    return [each["key"].rpartition(".")[2] for each in json.loads(result.out)["problems"]]


def test_an_account_that_terraform_made_is_a_line_to_fill_in(cli, saved):
    result = cli("import", saved(TFVARS + "create_service_accounts = true\n", "c.tfvars"), "--json")
    assert (result.status, to_fix(result)) == (2, ["service_account_email"] * 2)


def test_a_tier_that_only_the_template_holds_is_a_line_to_fill_in(cli, saved):
    text = "nodeset_name: pod\ninstance_template: t\nzone_policy_allow: [us-east5-b]\n"
    command = ("import", saved(text), "--project", "p", "--cluster-name", "lab", "--image", "w:1")
    command += ("--var", "pod.machine_type=ct6e-standard-4t")
    assert to_fix(cli(*command, "--json")) == ["kind"]
    for spot, kind in (("true", Tier.SPOT), ("false", Tier.ON_DEMAND)):
        assert pod_of(cli(*command, "--var", f"pod.spot={spot}")).capacity[0].kind is kind
