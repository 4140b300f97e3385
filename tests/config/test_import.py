import json

import pytest

from slurm_tpu.config.load import load_config, parse_config
from slurm_tpu.config.model import Auth, Tier
from slurm_tpu.core.model.slices import all_slices
from tests.config.builders import SAMPLES

UNDEPLOYED = (SAMPLES / "blueprint.yaml").read_text()
BLUEPRINT = UNDEPLOYED.replace("$(account.service_account_email)", "tpus@lab.example").replace(
    "training, homes,", "training,"
)
TFVARS = (SAMPLES / "cluster.tfvars").read_text()
GENERATED = (SAMPLES / "generated.yaml").read_text()
ONE = "nodeset_name: one\nzone: us-central2-b\nnode_type: v4-8\ntf_version: 2.14.0\n"


@pytest.fixture
def imported(cli, saved):
    def run(text, name, *flags):
        result = cli("import", saved(text, name), *flags)
        assert result.status == 0, result.err
        return parse_config(result.out), result.err

    return run


def test_a_blueprint_keeps_its_names_and_defaults(imported):
    config, _ = imported(BLUEPRINT, "b.yaml")
    small, pod = config.nodesets
    assert list(all_slices(config)) == [
        "researchla-smalltpunodese-0",
        "researchla-pod-0",
        "researchla-pod-4",
    ]
    assert not config.tpu
    assert (small.preserve_tpu, small.node_count_dynamic_max) == (False, 0)
    assert small.docker_image.endswith("/slurm-gcp-6-9:tf-2.14.0")
    assert (small.enable_public_ip, pod.enable_public_ip) == (True, False)
    assert pod.subnetwork == "projects/my-project/regions/us-central2/subnetworks/lab-tpus"
    assert (pod.tf_version, pod.capacity[0].kind) == ("2.10", Tier.PREEMPTIBLE)
    assert (pod.timeouts.resume_timeout, pod.timeouts.suspend_time) == (900, 60)
    assert pod.partition_conf == {"Default": "YES", "MaxTime": "12:00:00"}
    assert [share.local_mount for share in pod.network_storage] == ["/home", "/opt/apps", "/data"]


def test_a_blueprint_lists_what_is_left_and_what_changes(imported):
    _, notes = imported(BLUEPRINT + "    settings: {prolog_scripts: [a]}\n", "b.yaml")
    left, changed = notes.split("Will behave differently")
    for thing in ("login", "MinNodes", "prolog_scripts"):
        assert thing in left
    assert "pod: the toolkit ignored preemptible; it now takes effect" in changed
    assert "jobs ask for -p pod, no longer -p train" in changed


def test_any_spelling_of_a_boolean_gives_the_same_file(cli, saved):
    shouted = BLUEPRINT.replace("false", "FALSE").replace("true", "Yes")
    assert cli("import", saved(shouted)).out == cli("import", saved(BLUEPRINT)).out


def test_flags_supply_what_a_blueprint_leaves_blank(imported, cli, saved):
    blank = BLUEPRINT.replace("my-project", "# set me")
    assert "pass --project" in cli("import", saved(blank)).err
    config, _ = imported(blank, "b.yaml", "--project", "theirs", "--var", "region=us-east1")
    assert (config.project_id, config.nodesets[0].zone) == ("theirs", "us-east1-b")


def test_tfvars_take_the_defaults_of_the_module_that_they_feed(imported):
    config, notes = imported(TFVARS, "c.tfvars")
    dev, pod = config.nodesets
    assert (dev.preserve_tpu, dev.node_count_dynamic_max, dev.tf_version) == (True, 1, "2.10")
    assert (pod.accelerator.name, pod.timeouts.suspend_time) == ("v3-32", 120)
    assert "dev: node_count_dynamic_max is 1, the default of slurm-gcp" in notes
    assert "pod: the toolkit ignored reserved" in notes

    dev, _ = imported(TFVARS + 'deployment_name = "x"\n', "c.tfvars")[0].nodesets
    assert (dev.preserve_tpu, dev.node_count_dynamic_max) == (False, 5)


@pytest.mark.parametrize(
    "settings",
    [
        "{subnetwork_name: tpus, project: host}",
        "{subnetwork_self_link: projects/host/regions/us-central2/subnetworks/tpus}",
    ],
)
def test_a_blueprint_on_a_shared_subnetwork(imported, settings):
    module = f"  - {{id: shared, source: m/pre-existing-subnetwork, settings: {settings}}}\n"
    config, _ = imported(BLUEPRINT.replace("[net]", "[shared]") + module, "b.yaml")
    assert config.nodesets[1].subnetwork == "projects/host/regions/us-central2/subnetworks/tpus"


def test_a_blueprint_loses_no_module_in_silence(imported):
    _, notes = imported(BLUEPRINT.replace("[net]", "[net, custom]"), "b.yaml")
    assert "pod: what it takes from the module custom" in notes


def test_only_a_nodeset_that_names_no_account_gets_ours_and_is_told_so(imported):
    config, notes = imported(BLUEPRINT, "b.yaml")
    ours = "slurm-worker@my-project.iam.gserviceaccount.com"
    assert [each.service_account.email for each in config.nodesets] == ["tpus@lab.example", ours]
    (note,) = [line for line in notes.splitlines() if ours in line]
    assert all(part in note for part in ("pod:", "service_account_email: default"))


@pytest.mark.parametrize(
    ("text", "name", "setting"),
    [
        (BLUEPRINT, "b.yaml", "    settings: {enable_slurm_auth: true}\n"),
        (TFVARS, "c.tfvars", "enable_slurm_auth = true\n"),
        (GENERATED, "config.yaml", "enable_slurm_auth: true\n"),
    ],
    ids=lambda _: "",
)
def test_the_controller_hands_over_either_kind_of_key(imported, text, name, setting):
    config, notes = imported(text, name)
    assert imported(text + setting, name) == (config, notes)
    assert config.auth == Auth()
    assert "818" in notes


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ("node_type: v4-64", "use -N8 in place of -N1"),
        ("accelerator_config: {version: V4, topology: 2x2x4}", "use -N4 in place of -N1"),
        ("accelerator_config: {version: V4, topology: wide}", "slurm-tpu nodesets gives the hosts"),
        ("node_type: v9-64", "slurm-tpu nodesets gives the hosts"),
    ],
)
def test_each_multi_host_nodeset_is_given_its_node_count(cli, saved, shape, advice):
    text = BLUEPRINT.replace("accelerator_config: {version: V4, topology: 2x2x4}", shape)
    changed = json.loads(cli("import", saved(text), "--json").out)["changed"]
    (note,) = [line for line in changed if "-N" in line]
    assert note.startswith("pod: the toolkit counts -N in slices, and slurm-tpu in hosts")
    assert advice in note


def test_only_one_partition_stays_the_default(imported):
    config, notes = imported(BLUEPRINT.replace("[big]", "[big, small_tpu_nodeset_one]"), "b.yaml")
    assert ["Default" in each.partition_conf for each in config.nodesets] == [True, False]
    assert "pod: jobs that name no partition now go only to smalltpunodese" in notes


@pytest.mark.parametrize(
    ("line", "name"), [("", "research"), ("create_network = true\n", "lab-default")]
)
def test_tfvars_hand_the_clusters_subnetwork_to_each_nodeset(imported, line, name):
    config, _ = imported(f'{TFVARS}subnetwork = "research"\n{line}', "c.tfvars")
    assert {each.subnetwork.rpartition("/")[2] for each in config.nodesets} == {name}


@pytest.mark.parametrize(("on", "dialled"), [("true", ("head:6817",)), ("false", ())])
def test_tfvars_of_a_hybrid_cluster_name_its_controller(imported, on, dialled):
    hybrid = '{ slurm_control_host = "head", slurm_control_host_port = "6817" }'
    text = f"{TFVARS}enable_hybrid = {on}\ncontroller_hybrid_config = {hybrid}\n"
    assert imported(text, "c.tfvars")[0].slurm.controller == dialled


def test_a_generated_config(imported):
    config, notes = imported(GENERATED, "config.yaml")
    (nodeset,) = config.nodesets
    assert list(all_slices(config)) == ["lab-v4x8-0", "lab-v4x8-1", "lab-v4x8-2"]
    assert config.slurm.controller == ("head:6820",)
    assert (nodeset.capacity[0].kind, nodeset.timeouts.resume_timeout) == (Tier.PREEMPTIBLE, 700)
    assert [share.remote_mount for share in nodeset.network_storage] == ["/homes"]
    assert "cloudsql_secret" in notes
    assert "not-to-be-shown" not in notes


def test_nodesets_in_files_of_their_own(imported, saved):
    saved(ONE, "nodeset_tpu_configs/one.yaml")
    beside, _ = imported("project: p\nslurm_cluster_name: lab\n", "config.yaml")
    alone, _ = imported(ONE, "one.yaml", "--project", "p", "--cluster-name", "lab")
    assert beside == alone
    assert alone.nodesets[0].accelerator.name == "v4-8"


@pytest.mark.parametrize(
    ("text", "name"),
    [(BLUEPRINT, "b.yaml"), (TFVARS, "c.tfvars"), (GENERATED, "config.yaml")],
    ids=lambda _: "",
)
def test_a_file_saved_on_windows_reads_the_same(imported, text, name):
    assert imported(text.replace("\n", "\r\n").encode("utf-8-sig"), name) == imported(text, name)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (TFVARS.replace('"2.10"', "2.10"), "c.tfvars", "put the version in quotes"),
        (TFVARS.replace('"dev"', '"dev" ]'), "c.tfvars", "c.tfvars:8: not valid HCL"),
        ("a = " + "[" * 5000 + "]" * 5000, "c.tfvars", "c.tfvars"),
        (TFVARS, "main.tf", "give its .tfvars"),
        ("deployment_groups: [{modules: yes}]", "b.yaml", "not in the expected form"),
        ("project: p\n", "config.yaml", "no TPU nodeset found"),
        (BLUEPRINT.replace("us-central2", "$(vars.zone)"), "b.yaml", "refers to itself"),
        (BLUEPRINT.replace("hosts: 8", "hosts: 6"), "b.yaml", "nearest valid counts are 4 and 8"),
    ],
    ids=lambda _: "",
)
def test_what_cannot_be_converted_says_why(cli, saved, text, name, message):
    result = cli("import", saved(text, name))
    assert result.status == 2
    assert message in result.err


def test_json_and_a_file(cli, tmp_path):
    out = tmp_path / "new.yaml"
    report = json.loads(cli("import", SAMPLES / "generated.yaml", "--json", "--out", out).out)
    assert parse_config(report["config"]) == load_config(out)
    assert "v4x8: jobs ask for -p v4x8, no longer -p tpu" in report["changed"]
