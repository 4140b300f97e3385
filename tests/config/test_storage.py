import pytest

from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import DataDisk, NetworkStorage
from slurm_tpu.state import files
from tests.config.builders import HOME, ONE_VM, POD, config_with, nodeset_with, refusal, text_of

DISK = "projects/mine/zones/us-east5-b/disks/data"


@pytest.mark.parametrize("name", ["data", DISK, f"https://www.googleapis.com/compute/v1/{DISK}"])
def test_a_plain_disk_is_mounted_if_it_can_be_and_never_formatted(name):
    assert nodeset_with(**ONE_VM, data_disks=[name]).data_disks == (
        DataDisk(source=DISK, read_only=False, mount="/mnt/disks/data", may_be_blank=True),
    )


def test_a_disk_with_settings():
    written = [
        {"name": "data", "mount": "/data/", "format": True},
        {"name": "raw", "mount": "none"},
    ]
    data, raw = nodeset_with(**ONE_VM, data_disks=written).data_disks
    assert data == DataDisk(source=DISK, read_only=False, mount="/data", format=True)
    assert raw.mount == ""


@pytest.mark.parametrize(
    "nodesets",
    [
        [{"node_count_dynamic_max": 4}],
        [ONE_VM | {"node_count_static": 1}],
        [ONE_VM, ONE_VM | {"nodeset_name": "other", "data_disks": [DISK]}],
    ],
    ids=["a pod", "two single hosts", "two nodesets"],
)
def test_a_disk_that_several_vms_attach_is_read_only(nodesets):
    config = config_with(nodesets=[POD | {"data_disks": ["data"]} | each for each in nodesets])
    assert all(nodeset.data_disks[0].read_only for nodeset in config.nodesets)


def test_a_nodesets_shares_join_and_replace_those_at_the_top():
    top = [HOME | {"server_ip": "$controller"}, HOME | {"local_mount": "/data"}]
    own = [{"remote_mount": "gs://sets/", "local_mount": "/data"}]
    (nodeset,) = parse_config(text_of({"network_storage": top}, network_storage=own)).nodesets
    assert nodeset.network_storage == (
        NetworkStorage(server_ip="ctl", remote_mount="/home", local_mount="/home", fs_type="nfs"),
        NetworkStorage(remote_mount="sets", local_mount="/data", fs_type="gcsfuse"),
    )


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"data_disks": [DISK.replace("5-b", "5-a")]}, "the disk is in us-east5-a"),
        ({"data_disks": ["data", DISK]}, "listed twice"),
        ({"data_disks": [{"name": "data", "format": True}]}, "8 VMs would attach this disk"),
        ({"data_disks": [{"name": "data", "read_only": False}]}, "8 VMs would attach this disk"),
        ({"data_disks": [{"name": "data", "mount": "/"}]}, "nothing can be mounted over /"),
        (
            {"data_disks": [{"name": "data", "mount": "/home"}], "network_storage": [HOME]},
            "/home is already taken",
        ),
        ({"network_storage": [HOME | {"server_ip": ""}]}, "is required for NFS"),
        ({"network_storage": [HOME | {"local_mount": "home"}]}, "is not an absolute path"),
        ({"network_storage": [HOME | {"fs_type": "gcsfuse"}]}, "is not a bucket's name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(written, message):
    assert message in refusal(**written)


def bucket_at(folder):
    return {"remote_mount": "gs://keys", "local_mount": folder}


def key_at(path, key="munge_key_file"):
    return {"auth": {key: path}}


@pytest.mark.parametrize("key", ["munge_key_file", "slurm_key_file"])
@pytest.mark.parametrize(
    ("path", "written"),
    [
        ("/data/k", {}),
        ("//etc/../data/deep/k", {}),
        ("/home/b/k", {"network_storage": [HOME, bucket_at("/home/b")]}),
        ("/keys/k", {"container": {"mounts": ["/data/private:/keys"]}}),
        ("/k", {"container": {"mounts": ["/data/k:/k:ro"]}}),
        ("/mnt/data/k", {"services": [{"name": "s", "image": "s", "mounts": ["/data:/mnt/data"]}]}),
    ],
)
def test_a_key_file_on_a_bucket_is_refused(key, path, written):
    top = key_at(path, key) | {"network_storage": [bucket_at("/data")]}
    assert f"auth.{key}" in refusal(top, **written)


@pytest.mark.parametrize(
    ("path", "written"),
    [
        ("/database/k", {}),
        ("/data/nfs/k", {"network_storage": [HOME | {"local_mount": "/data/nfs"}]}),
        ("/data/k", {"network_storage": [HOME | {"local_mount": "/data"}]}),
        ("/data/disk/k", {"data_disks": [{"name": "d", "mount": "/data/disk"}]}),
    ],
)
def test_a_key_file_beside_a_bucket_is_taken(path, written):
    top = key_at(path) | {"network_storage": [bucket_at("/data")]}
    assert parse_config(text_of(top, **written)).auth.key_file == path


def test_a_stored_config_with_its_key_on_a_bucket_still_serves_to_release(saved):
    stored = saved(
        text_of(key_at("/data/k"), network_storage=[bucket_at("/data")]), files.LAST_VALID_CONFIG
    )
    assert files.recall_config([stored.parent]).nodesets
