import pytest

from slurm_tpu.config import accelerators
from slurm_tpu.config.model import Mount, Probe, ServiceAccount
from tests.config.builders import POD, nodeset_with, refusal

HOST_SUBNET = "projects/host/regions/us-east5/subnetworks/tpus"
SHARED = {"node_type": "v6e-8", "share_hosts": True}
SERVE = {"name": "serve", "image": "vllm"}


@pytest.mark.parametrize(
    ("name", "hosts", "chips", "cpus"),
    [
        ("v2-8", 1, 4, 96),
        ("v2-32", 4, 16, 96),
        ("v3-2048", 256, 1024, 96),
        ("v4-8", 1, 4, 240),
        ("v4-16", 2, 8, 240),
        ("v4-640", 80, 320, 240),
        ("v5litepod-1", 1, 1, 24),
        ("v5e-4", 1, 4, 112),
        ("v5litepod-8", 1, 8, 224),
        ("v5litepod-16", 4, 16, 112),
        ("v5p-12288", 1536, 6144, 208),
        ("v6e-1", 1, 1, 44),
        ("v6e-8", 1, 8, 180),
        ("V6E-16", 4, 16, 180),
        ("v6e-256", 64, 256, 180),
    ],
)
def test_sizes(name, hosts, chips, cpus):
    found = accelerators.find(name)
    assert (found.hosts, found.chips, found.cpus) == (hosts, chips, cpus)


@pytest.mark.parametrize("name", ["v2-64", "v4-9", "v4-24", "v6e-2", "v6e-512", "v6e", "tpu7x-4"])
def test_sizes_that_do_not_exist(name):
    assert accelerators.find(name) is None


@pytest.mark.parametrize(
    ("version", "topology", "name"),
    [
        ("V2", "2x2", "v2-8"),
        ("v4", "2x2x1", "v4-8"),
        ("V5P", "4x4x16", "v5p-512"),
        ("V5LITEPOD", "2x4", "v5litepod-8"),
    ],
)
def test_a_topology_is_asked_for_as_written(version, topology, name):
    shape = {"version": version, "topology": topology}
    found = nodeset_with(node_type="", accelerator_config=shape, node_count_dynamic_max=0)
    assert (found.accelerator.name, found.accelerator.topology) == (name, topology)
    assert found.accelerator.by_topology


def test_a_turned_topology_takes_the_apis_spelling():
    assert accelerators.from_topology("v4", "4x2x4").topology == "2x4x4"
    assert accelerators.from_topology("v4", "16x4x4").topology == "4x4x16"


def test_the_terraform_modules_defaults():
    nodeset = nodeset_with(docker_image=None, tf_version="2.14.0", node_count_dynamic_max=None)
    assert nodeset.docker_image == "gcr.io/schedmd-slurm-public/tpu:slurm-gcp-6-2-tf-2.14.0"
    assert nodeset.runtime_version == "tpu-vm-tf-2.14.0"
    assert (nodeset.node_count, nodeset.preserve_tpu, nodeset.enable_public_ip) == (0, True, False)
    assert (nodeset.network, nodeset.subnetwork, nodeset.data_disks) == ("", "", ())
    assert nodeset.service_account == ServiceAccount(
        email="slurm-worker@mine.iam.gserviceaccount.com"
    )


def test_the_runtime_follows_the_generation_unless_set():
    assert nodeset_with().runtime_version == "v2-alpha-tpuv6e"
    assert nodeset_with(tf_version="2.14.0", runtime_version="mine").runtime_version == "mine"


def test_a_new_type_is_taken_on_the_admins_word():
    found = nodeset_with(node_type="v9-16", hosts_per_slice=2, runtime_version="v9").accelerator
    assert (found.name, found.generation, found.hosts) == ("v9-16", "v9", 2)


@pytest.mark.parametrize(
    ("written", "network", "subnetwork"),
    [
        ({"subnetwork": "tpus"}, "", "projects/mine/regions/us-east5/subnetworks/tpus"),
        ({"network": "vpc"}, "projects/mine/global/networks/vpc", ""),
        (
            {"subnetwork_self_link": f"https://www.googleapis.com/compute/v1/{HOST_SUBNET}"},
            "",
            HOST_SUBNET,
        ),
        (
            {"network": "vpc", "subnetwork": HOST_SUBNET},
            "projects/host/global/networks/vpc",
            HOST_SUBNET,
        ),
        (
            {"network": "projects/host/global/networks/vpc", "subnetwork": "tpus"},
            "projects/host/global/networks/vpc",
            HOST_SUBNET,
        ),
    ],
)
def test_networks_become_paths_and_keep_their_host_project(written, network, subnetwork):
    nodeset = nodeset_with(**written)
    assert (nodeset.network, nodeset.subnetwork) == (network, subnetwork)


def test_the_toolkits_other_spellings():
    nodeset = nodeset_with(
        disable_public_ips=False,
        service_account_email="tpu@mine.iam.gserviceaccount.com",
        service_account_scopes=["cloud-platform"],
    )
    assert nodeset.enable_public_ip
    assert nodeset.service_account == ServiceAccount(
        email="tpu@mine.iam.gserviceaccount.com",
        scopes=("https://www.googleapis.com/auth/cloud-platform",),
    )


def test_slurm_settings_take_slurms_spelling():
    nodeset = nodeset_with(node_conf={"cpus": 2}, partition_conf={"maxtime": "1-00:00:00"})
    assert (nodeset.node_conf, nodeset.partition_conf) == ({"CPUs": "2"}, {"MaxTime": "1-00:00:00"})


@pytest.mark.parametrize(
    "image",
    ["ubuntu", "a/b_c:V1.0-rc", "Registry.lab:5000/a/b", "10.0.0.1:5000/w@sha256:" + "a" * 64],
)
def test_any_image_that_docker_can_name(image):
    assert nodeset_with(docker_image=image).docker_image == image


def test_a_link_copied_with_its_last_slash():
    nodeset = nodeset_with(reservation="projects/owner/reservations/big/")
    assert nodeset.capacity[0].reservation.name == "big"


def test_a_refused_project_is_not_also_missing_from_the_secret():
    top = {"project_id": "${PROJECT}", "auth": {"munge_key_secret": "munge"}}
    assert "is not a project id" in refusal(top)


def test_containers():
    nodeset = nodeset_with(
        preemption_signal="sigusr1",
        container={"ulimits": {"stack": "8:unlimited"}, "mounts": ["/data:/in:ro", "/logs"]},
        services=[SERVE | {"command": "vllm 'a b' ''", "tpu": True, "readiness": {"tcp": 8000}}],
    )
    assert nodeset.preemption_signal == "USR1"
    assert nodeset.container.ulimits == {"stack": "8:-1"}
    assert nodeset.container.mounts == (
        Mount(source="/data", target="/in", read_only=True),
        Mount(source="/logs", target="/logs"),
    )
    assert nodeset.tpu_service.command == ("vllm", "a b", "")
    assert nodeset.tpu_service.readiness == Probe(tcp=8000)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"node_count_dynamic_max": 6}, "the nearest valid counts are 4 and 8"),
        ({"node_count_static": 1}, "the nearest valid counts are 0 and 4"),
        ({"zone": None}, "zone: is required"),
        ({"zone": "us-east5"}, "'us-east5' is not a zone"),
        ({"node_type": ""}, "node_type or accelerator_config is required"),
        ({"node_type": "v6e-12"}, "choose from v6e-1, v6e-4, v6e-8, v6e-16"),
        ({"node_type": "tpu7x-8", "api": "tpu"}, "does not serve tpu7x-8"),
        ({"node_type": "v9-8", "hosts_per_slice": 2}, "runtime_version: has no default"),
        ({"hosts_per_slice": 2}, "a v6e-16 has 4"),
        ({"accelerator_config": {"version": "V6E"}}, "topology: is required beside version"),
        ({"accelerator_config": {"version": "V6E", "topology": "2x4"}}, "describes a v6e-8"),
        ({"accelerator_config": {"version": "V4", "topology": "4x4"}}, "v4 has no topology 4x4"),
        ({"docker_image": ""}, "is required when there is no tf_version"),
        ({"docker_image": "--privileged"}, "is not an image"),
        ({"enable_public_ip": True, "disable_public_ips": True}, "contradicts enable_public_ip"),
        ({"enable_public_ip": True, "enable_public_ips": False}, "contradicts"),
        ({"service_account": "a@b.c", "service_account_email": "x@b.c"}, "contradicts"),
        ({"subnetwork": HOST_SUBNET.replace("east5", "west1")}, "is in us-west1"),
        ({"subnetwork": HOST_SUBNET, "network": "projects/b/global/networks/n"}, "in project b"),
        ({"nodeset_name": "tpu_pod"}, "cannot be part of a TPU's id"),
        ({"nodeset_name": "default"}, "a meaning of its own"),
        ({"nodeset_name": "p" * 58}, "would reach 64 characters"),
        ({"labels": {"slurm_tpu_owner": "me"}}, "are set by slurm-tpu"),
        ({"labels": {"team": "Vision"}}, "is not a label's value"),
        ({"labels": {f"k{n}": "v" for n in range(53)}}, "the limit is 52"),
        ({"metadata": {"startup-script": "id"}}, "boots its workers with this key"),
        ({"metadata": {"slurm_docker_image": "x"}}, "boots its workers with this key"),
        ({"metadata": {"slurm-tpu-x": "x"}}, "boots its workers with this key"),
        ({"metadata": {"big": "x" * 300_000}}, "256 KiB"),
        ({"node_conf": {"Features": "a\nNodeName=x"}}, "is not safe in slurm.conf"),
        ({"node_conf": {"Features": "a State=DOWN"}}, "is not safe in slurm.conf"),
        ({"node_conf": {"State": "IDLE"}}, "manages each node's State"),
        ({"node_conf": {"RealMemory": "64G"}}, "is not a whole number"),
        ({"node_conf": {"CPUs": 0}}, "is not above 0"),
        ({"node_conf": {"Weight": "heavy"}}, "is not a whole number"),
        ({"partition_conf": {"DefMemPerNode": "64G"}}, "is not a whole number"),
        ({"partition_conf": {"Hidden": "on"}}, "is not YES or NO"),
        ({"partition_conf": {"State": "OFF"}}, "is not UP, DOWN"),
        ({"docker_image": "gcr.io/My-Project/worker:1"}, "with NAME in lower case"),
        ({"docker_image": "worker:1:2"}, "is not an image"),
        ({"node_conf": {"RealMemroy": 1}}, "did you mean RealMemory?"),
        ({"partition_conf": {"minnodes": 1}}, "to keep slices whole"),
        ({"partition_conf": {"MaxNodes": 6}}, "split or share a slice"),
        ({"partition_conf": {"OverSubscribe": "YES"}}, "split or share a slice"),
        ({"partition_conf": {"LLN": True}}, "split or share a slice"),
        ({"partition_conf": {"SuspendTime": 60}}, "set timeouts.suspend_time"),
        ({"partition_conf": {"MaxTime": "2h"}}, "is not a Slurm time limit"),
        ({"timeouts": {"resume_timeout": "1d"}}, "out of range"),
        ({"share_hosts": True}, "one host and several chips, and v6e-16 is not"),
        (SHARED | {"node_type": "v6e-1"}, "one host and several chips, and v6e-1 is not"),
        (SHARED | {"services": [SERVE | {"tpu": True}]}, "the service serve has them all"),
        (SHARED | {"node_conf": {"Gres": "tpu:8"}}, "node_conf.Gres counts them too"),
        (SHARED | {"partition_conf": {"OverSubscribe": "EXCLUSIVE"}}, "sets OverSubscribe itself"),
        ({"preemption_signal": "KILL"}, "is not one of USR1"),
        ({"container": {"env": {"A": "a\nB=b"}}}, "holds a line break"),
        ({"services": [SERVE | {"command": ["ls", None]}]}, "put it in quotes"),
        ({"services": [SERVE, SERVE]}, "two services are named serve"),
        (
            {"services": [SERVE | {"tpu": True}, SERVE | {"name": "other", "tpu": True}]},
            "services serve and other both ask for the TPU",
        ),
        ({"services": [SERVE | {"mounts": ["/dev/vfio"]}]}, "holds the TPU devices"),
        (
            {"services": [SERVE | {"tpu": True}], "container": {"mounts": ["/dev"]}},
            "holds the TPU devices",
        ),
        ({"services": [SERVE | {"readiness": {"timeout": 5}}]}, "exactly one of http, tcp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_on_a_nodeset(written, message):
    assert message in refusal(**written)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"project_id": None}, "set it here, or once at the top"),
        ({"nodesets": [POD, POD]}, "pod also names the nodeset on line"),
        ({"slurm": {"controller": []}}, "the list is empty"),
        ({"slurm": {"controller": "ctl:99999"}}, "is not HOST or HOST:PORT"),
        ({"slurm": {"controller": "ctl", "placeholder_address": "nowhere"}}, "numeric IP"),
        ({"auth": {"slurm_key_file": "/k", "munge_key_secret": "k"}}, "cannot be set together"),
        ({"auth": {"slurm_key_file": "k"}}, "auth.slurm_key_file: 'k' is not an absolute path"),
        ({"auth": {"munge_key_file": "/k", "munge_key_secret": "k"}}, "cannot be set together"),
        ({"state_dir": "state"}, "is not an absolute path"),
        ({"endpoints": {"insecure": True}}, "needs TLS"),
        ({"endpoints": {"compute": "http://127.0.0.1:1"}}, "credentials in plain text"),
        ({"prices": {"v6e": {"spot": "cheap"}}}, "is not a price"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_at_the_top(written, message):
    assert message in refusal(written)


@pytest.mark.parametrize(
    ("written", "email"),
    [
        ({"project_id": "other"}, "slurm-worker@other.iam.gserviceaccount.com"),
        ({"project_id": "lab.org:tpus"}, "slurm-worker@tpus.lab.org.iam.gserviceaccount.com"),
        ({"service_account": {"scopes": ["a"]}}, "slurm-worker@mine.iam.gserviceaccount.com"),
        ({"service_account_scopes": ["a"]}, "slurm-worker@mine.iam.gserviceaccount.com"),
        ({"service_account": {"email": "default"}}, ""),
        ({"service_account": "default"}, ""),
        ({"service_account_email": "default"}, ""),
    ],
)
def test_hosts_get_the_projects_default_account_only_when_it_is_asked_for(written, email):
    assert nodeset_with(**written).service_account.email == email


def test_a_boot_disks_key_must_serve_every_zone():
    key = "projects/keys/locations/{}/keyRings/ring/cryptoKeys/disks".format
    elsewhere = [{"kind": "spot", "zones": ["us-east5-b", "europe-west4-a"]}]
    link = f"//cloudkms.googleapis.com/{key('us-east5')}"
    assert nodeset_with(boot_disk_key=link).boot_disk_key == key("us-east5")
    assert nodeset_with(boot_disk_key=key("global"), capacity=elsewhere).boot_disk_key
    assert "europe-west4-a" in refusal(boot_disk_key=key("us-east5"), capacity=elsewhere)
    assert "c2VjcmV0" not in refusal(boot_disk_key="c2VjcmV0")
