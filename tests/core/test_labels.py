import pytest
from msgspec import defstruct, structs

from slurm_tpu.config import model
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.site import Include, Trust
from tests.support.world import OTHER_ZONE, SITE, make_config, nodeset

NFS = {"server_ip": "10.0.0.2", "remote_mount": "/home", "local_mount": "/home"}
MOUNT = {"source": "/a", "target": "/b"}
SERVICE = {"name": "side", "image": "side:1"}
KEY_FILE = {"auth": {"munge_key_file": "/etc/munge.key"}}
DEFAULT_ACCOUNT = {"service_account": {"email": "default"}}
ONE_VM = {"node_type": "v6e-4", "node_count_dynamic_max": 1}

# What slurm-tpu's first release gave for each key that counts. Add to these, and change none.
# Its hosts had the project's default account, which `email: default` asks for.
RELEASED_SPECS = [
    ("d5a2e65b0e19cf05", {}),
    ("02cb5e98c71fcf2a", {"nodeset_name": "other"}),
    ("ae880e4ef3fe4c3a", {"project_id": "other-project"}),
    ("9cde4b46f40f3244", {"node_type": "v6e-32"}),
    ("7cb7ad53444861a7", {"node_type": "v5litepod-16"}),
    ("fe3ccb8b869d8c06", {"node_type": "v4-32"}),
    (
        "c9f0125bdfe14ac2",
        {"node_type": None, "accelerator_config": {"version": "V4", "topology": "2x2x2"}},
    ),
    ("cfaa47156605c1f6", {"node_type": "v9-16", "hosts_per_slice": 2, "runtime_version": "v9"}),
    ("9d422877f6168621", {"node_type": "v9-16", "hosts_per_slice": 4, "runtime_version": "v9"}),
    ("efdda0b3ebc69402", {"runtime_version": "tpu-ubuntu2204-base"}),
    ("191139e74f59a183", {"docker_image": "registry.example/worker:2"}),
    ("95abe4272577f6a6", {"tf_version": "2.14.0"}),
    ("8ba71f53ab1def33", {"tf_version": "2.14.0", "docker_image": None}),
    ("df670a0239362373", {"network": "net"}),
    ("7c9af06746ca79ce", {"subnetwork": "sub"}),
    ("c8db1d26403913e8", {"enable_public_ip": True}),
    ("c8c4a4aea6239543", {"service_account": {"email": "tpu@lab-project.iam.gserviceaccount.com"}}),
    (
        "3c9320c0f7fbf210",
        {"service_account": {"email": "default", "scopes": ["cloud-platform"]}},
    ),
    ("020dfd9608964c1b", {"labels": {"team": "a", "cost": "b"}}),
    ("5755d73f3b14803b", {"tags": ["slurm", "b"]}),
    ("00adcb5af0bdf42f", {"metadata": {"z": "h\u00e9llo", "a": "b"}}),
    ("f8dcb3220853ebc6", {"preemption_signal": "USR1"}),
    ("e3a03cf6938f06ee", {"data_disks": ["data"]}),
    ("d9c7ca48f24d3a14", ONE_VM),
    ("ba3ab60fd8fdf88e", ONE_VM | {"data_disks": ["data"]}),
    ("675a1e6595917044", ONE_VM | {"data_disks": [{"name": "data", "mount": "none"}]}),
    (
        "349f316409cc5370",
        ONE_VM | {"data_disks": [{"name": "data", "format": True, "fs_type": "xfs"}]},
    ),
    (
        "d1c1e919159f7a46",
        ONE_VM | {"data_disks": [{"name": "data", "format": True, "fs_type": "ext4"}]},
    ),
    ("480f922b353343dc", {"network_storage": [NFS]}),
    ("e0960ef5768a6c5f", {"network_storage": [NFS | {"mount_options": "ro"}]}),
    (
        "3cfd43bed120433b",
        {"network_storage": [{"remote_mount": "gs://bucket", "local_mount": "/data"}]},
    ),
    ("e05196b9fd41d6e0", {"container": {"privileged": False}}),
    ("da48938224eb527b", {"container": {"shm_size": "8g"}}),
    ("b00f483f41696d16", {"container": {"ulimits": {"nofile": "4096"}}}),
    ("377d365fd44eb268", {"container": {"env": {"B": "1", "A": "2"}}}),
    ("e8f9f6264294d846", {"container": {"mounts": [MOUNT]}}),
    ("c7f071779ce17463", {"container": {"mounts": [MOUNT | {"read_only": True}]}}),
    ("9b204393382e4ebb", {"services": [SERVICE]}),
    (
        "b6b26fa4069e51b0",
        {"services": [SERVICE | {"command": ["serve"], "env": {"A": "b"}, "mounts": [MOUNT]}]},
    ),
    ("38d925db0e7f1eca", {"services": [SERVICE | {"tpu": True, "workers": "first"}]}),
    (
        "34594c6d0df2ca4b",
        {"services": [SERVICE | {"readiness": {"http": "http://localhost:80/ready"}}]},
    ),
    ("34ec982da10d5668", {"services": [SERVICE | {"readiness": {"tcp": 80, "timeout": 30}}]}),
    ("e077063fa7007ce0", {"services": [SERVICE | {"readiness": {"command": ["true"]}}]}),
    ("e5acf8d1bd401628", {"top": {"network_storage": [NFS | {"server_ip": "$controller"}]}}),
    ("d1c1fb44b3bd5006", {"top": {"auth": {"munge_key_file": "/keys/munge.key"}}}),
    ("85defebf557faa24", {"top": {"auth": {"munge_key_secret": "munge"}}}),
    ("238c917ca29e948d", {"top": {"slurm": {"controller": ["ctl:6817", "backup:6817"]}}}),
]
# The fields that a running TPU does not depend on.
NOT_HASHED = {
    model.Nodeset: {
        *("zone", "capacity", "node_count_static", "node_count_dynamic_max", "preserve_tpu"),
        *("preserve_tpu_set", "idle_jobs", "share_hosts"),
        *("node_conf", "partition_conf", "timeouts", "keep_failed", "keep_warm", "egress"),
    },
    model.Accelerator: {"chips_per_host", "cpus", "memory_mb", "by_topology"},
    model.Auth: set(),
}


def spec(top=None, **changes):
    config = make_config(nodeset() | DEFAULT_ACCOUNT | changes, **KEY_FILE | (top or {}))
    return labels.spec_hash(config, config.nodesets[0])


def test_labels_stay_as_released():
    """If one changed, an upgrade would disown or replace every running TPU."""
    entry = {"kind": "reservation", "reservation": "projects/owner-project/reservations/big"}
    config = make_config(nodeset(capacity=[entry], **DEFAULT_ACCOUNT), **KEY_FILE)
    (pod,) = config.nodesets
    found = labels.for_tpu(config, pod, pod.capacity[0], SITE)
    del found[labels.CONF], found[labels.SETTINGS], found[labels.KEY]  # which a TPU may lack
    assert found == {
        "slurm_tpu_cluster": "lab",
        "slurm_tpu_nodeset": "pod",
        "slurm_tpu_owner": "28a8294df5e8762e",
        "slurm_tpu_hosts": "4",
        "slurm_tpu_rung": "reservation-3d75cc58",
        "slurm_tpu_spec": "d5a2e65b0e19cf05",
        "slurm_tpu_site": "9896e8abd02a8738",
    }


@pytest.mark.parametrize(("auth", "suffix"), [({}, ""), (KEY_FILE, "-unneeded")])
def test_a_new_key_outdates_a_tpu_wherever_it_got_the_old_one(auth, suffix):
    config = make_config(**auth)
    (pod,) = config.nodesets
    made = labels.for_tpu(config, pod, pod.capacity[0], SITE)
    assert (made[labels.KEY], labels.needs_link(made)) == ("1f4baa7d73eb097d" + suffix, not auth)
    sites = (structs.replace(SITE, trust=each) for each in (SITE.trust, None, Trust("new", "")))
    assert [labels.has_other_key(made, site) for site in sites] == [False, False, True]


def test_a_released_tpu_fits_a_site_with_included_files():
    site = structs.replace(SITE, includes=(Include("/etc/slurm/queues.conf", b"A=1\n"),))
    assert labels.fits_site({"slurm_tpu_site": "9896e8abd02a8738"}, site)


@pytest.mark.parametrize(("released", "change"), RELEASED_SPECS)
def test_spec_hashes_stay_as_released(released, change):
    assert spec(**change) == released


def test_a_tpu_that_was_not_built_for_sharing_does_not_fit_a_nodeset_that_shares():
    assert spec(**ONE_VM, share_hosts=True) != spec(**ONE_VM)


def test_each_key_that_counts_gives_a_spec_of_its_own():
    assert len({released for released, _ in RELEASED_SPECS}) == len(RELEASED_SPECS)


@pytest.mark.parametrize("kind", NOT_HASHED)
def test_every_field_is_known_to_count_or_not(kind):
    """Put a new field in labels.SPEC_FIELDS if a TPU is built from it, or else in NOT_HASHED."""
    assert sorted(kind.__struct_fields__) == sorted([*labels.SPEC_FIELDS[kind], *NOT_HASHED[kind]])


def test_turning_job_images_on_replaces_a_tpu_but_editing_the_list_does_not():
    assert spec() != spec(job_images=["r.test/a/"]) == spec(job_images=["r.test/a/", "python"])


def test_a_key_from_a_later_release_replaces_no_tpu():
    config = make_config(nodeset(**DEFAULT_ACCOUNT), **KEY_FILE)
    (pod,) = config.nodesets
    later = defstruct("Later", [("later_key", int, 0)], bases=(model.Nodeset,), kw_only=True)
    assert labels.spec_hash(config, later(**structs.asdict(pod), later_key=1)) == spec()


@pytest.mark.parametrize(
    "change",
    [
        {"node_count_dynamic_max": 40},
        {"node_count_static": 4},
        {"zone": OTHER_ZONE},
        {"preserve_tpu": False},
        {"secure_boot": False},
        {"keep_failed": "30m"},
        {"node_conf": {"CPUs": 8}},
        {"top": {"tpu": False, "slurm": {"controller": "ctl:6817", "bin_dir": "/opt/bin"}}},
        {"capacity": [{"kind": "spot", "zones": [OTHER_ZONE]}]},
        {"timeouts": {"suspend_time": 5}},
        {"partition_conf": {"MaxTime": "10"}},
        {"node_type": None, "accelerator_config": {"version": "V6E", "topology": "4x4"}},
    ],
)
def test_what_leaves_the_tpu_as_it_is_leaves_its_spec(change):
    assert spec(**change) == spec()


@pytest.mark.parametrize(
    "change",
    [
        {"docker_image": "registry.example/worker:2"},
        {"runtime_version": "tpu-ubuntu2204-base"},
        {"node_type": "v6e-32"},
        {"tags": ["slurm"]},
        {"metadata": {"a": "b"}},
        {"container": {"env": {"A": "b"}}},
        {"enable_public_ip": True},
        {"service_account": None},
        {"secure_boot": True},
        {"boot_disk_key": "projects/p/locations/us-east5/keyRings/r/cryptoKeys/k"},
    ],
)
def test_what_makes_another_tpu_changes_its_spec(change):
    assert spec(**change) != spec()
