import subprocess

import pytest

from slurm_tpu.worker import storage
from slurm_tpu.worker.system import BootError

CACHE_LIMIT = "stat_cache_ttl=60s,type_cache_ttl=60s"


@pytest.fixture
def mounts(program):
    program("mount.nfs")
    program("mount.gcsfuse")
    return program("mount")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A blank disk, as a file that the real wipefs and mkfs work on."""
    monkeypatch.setattr(storage, "DISKS", tmp_path)
    device = tmp_path / "google-persistent-disk-1"
    device.write_bytes(bytes(4 << 20))
    return device


@pytest.fixture
def mount_disk(make_settings, tmp_path):
    def mount(node_type="v6e-8", hosts=1, **keys):
        entry = {"name": "data", "mount": f"{tmp_path}/data", **keys}
        settings = make_settings(
            node_type=node_type, node_count_dynamic_max=hosts, data_disks=[entry]
        )
        storage.mount_all(settings, tmp_path, str.encode)

    return mount


def nfs(path):
    return {"server_ip": "10.0.0.9", "remote_mount": "/x", "local_mount": path, "fs_type": "nfs"}


def test_shares_are_mounted_parents_first_and_once_a_boot(make_settings, mounts, tmp_path):
    bucket = {"remote_mount": "bucket", "local_mount": f"{tmp_path}/a/b", "fs_type": "gcsfuse"}
    settings = make_settings(
        network_storage=[bucket | {"mount_options": "ro"}, nfs(f"{tmp_path}/a")]
    )
    storage.mount_all(settings, tmp_path, str.encode)
    storage.mount_all(settings, tmp_path, str.encode)
    assert mounts() == [
        ["-t", "nfs", "-o", "defaults", "--", "10.0.0.9:/x", f"{tmp_path}/a"],
        ["-t", "gcsfuse", "-o", f"ro,allow_other,{CACHE_LIMIT}", "--", "bucket", f"{tmp_path}/a/b"],
    ]


def test_a_failed_mount_gives_its_cause_and_is_tried_next_time(
    make_settings, mounts, program, tmp_path
):
    program("mount", "sys.exit('mount.nfs: access denied by server' if len(calls) == 1 else 0)")
    settings = make_settings(network_storage=[nfs(f"{tmp_path}/a")])
    with pytest.raises(BootError, match=f"cannot mount {tmp_path}/a: mount.nfs: access denied"):
        storage.mount_all(settings, tmp_path, str.encode)
    storage.mount_all(settings, tmp_path, str.encode)
    assert len(mounts()) == 2


@pytest.fixture
def without_client(make_settings, program, mocker, tmp_path, pauses):
    """Gives the options of the one mount that is left, and the packages that were installed."""
    mocker.patch("shutil.which", return_value=None)
    table = tmp_path / "mount-table"

    def mount(speaks, otherwise="Protocol not supported", has_route=True, **keys):
        apt = program("apt-get", f"sys.exit('update' in args or {not has_route})")
        works = f"'addr=' not in args[3] or args[3].split(',')[0][5:] in {speaks!r}"
        record = f"open('{table}', 'x').write(args[3])"
        program("mount", f"{record} if {works} else sys.exit({otherwise!r})")
        program("umount", f"import os; os.remove('{table}')")
        settings = make_settings(network_storage=[nfs(f"{tmp_path}/a") | keys])
        storage.mount_all(settings, tmp_path, str.encode)
        return table.read_text(), [call[-1] for call in apt() if "install" in call]

    return mount


@pytest.mark.parametrize(
    ("speaks", "asked", "given"),
    [
        (["4.1", "3"], "hard,bg,retry=5", "vers=4.1,hard,addr=10.0.0.9"),
        (["3"], "nolock,ro", "vers=3,nolock,ro,addr=10.0.0.9"),
        (["4.2", "3"], "nfsvers=3,nolock", "vers=3,nolock,addr=10.0.0.9"),
        (["4.0", "3"], "vers=4", "vers=4.0,addr=10.0.0.9"),
    ],
)
def test_the_kernel_mounts_nfs_with_no_client(without_client, speaks, asked, given):
    assert without_client(speaks, mount_options=asked) == (given, [])


@pytest.mark.parametrize(
    ("speaks", "asked"),
    [
        ([], "ro"),
        (["3"], "lock"),
        (["3"], "hard"),
        (["4.2", "3"], "vers=3"),
        (["4.2"], "sec=krb5p"),
    ],
)
def test_the_client_is_installed_where_the_kernel_will_not_do(without_client, speaks, asked):
    assert without_client(speaks, mount_options=asked) == (asked, ["nfs-common"])


def test_nfs_3_is_not_mounted_with_local_locks_for_lack_of_a_route(without_client, tmp_path):
    with pytest.raises(BootError, match=r"route.*NFS 4.*nolock"):
        without_client(["3"], has_route=False)
    assert not (tmp_path / "mount-table").exists()


@pytest.mark.parametrize("said", ["permission denied", "cannot mount 10.0.0.9:/a read-only"])
def test_a_servers_refusal_is_not_hidden_behind_apt(without_client, said):
    with pytest.raises(BootError, match=f"cannot mount .*: {said}"):
        without_client([], otherwise=said)


def test_a_missing_gcsfuse_is_taken_from_the_image(make_settings, mounts, mocker, tmp_path):
    mocker.patch("shutil.which", return_value=None)
    mocker.patch.object(storage, "GCSFUSE", [f"{tmp_path}/gcsfuse"])
    bucket = {"remote_mount": "bucket", "local_mount": f"{tmp_path}/a", "fs_type": "gcsfuse"}
    image = {f"{tmp_path}/gcsfuse": b"program"}
    storage.mount_all(make_settings(network_storage=[bucket]), tmp_path, image.get)
    assert (tmp_path / "gcsfuse").read_bytes() == b"program"
    assert mounts()[0][3] == f"implicit_dirs,file_mode=666,dir_mode=777,allow_other,{CACHE_LIMIT}"


@pytest.mark.parametrize(
    "own", ["metadata_cache_ttl_secs=-1", "metadata-cache-ttl-secs=0", "stat_cache_ttl=5s"]
)
def test_the_admins_cache_limit_stands(make_settings, mounts, tmp_path, own):
    bucket = {"remote_mount": "bucket", "local_mount": f"{tmp_path}/a", "fs_type": "gcsfuse"}
    settings = make_settings(network_storage=[bucket | {"mount_options": own}])
    storage.mount_all(settings, tmp_path, str.encode)
    assert mounts()[0][3] == f"{own},allow_other"


def test_a_blank_disk_is_not_formatted_unasked(mount_disk, disk, mounts):
    with pytest.raises(BootError, match="data disk 1 has no file system"):
        mount_disk()
    assert (any(disk.read_bytes()), mounts()) == (False, [])


def test_a_blank_disk_is_formatted_when_asked(mount_disk, disk, mounts, tmp_path):
    mount_disk(format=True)
    assert b"ext4" in subprocess.check_output(["wipefs", "--no-act", disk])
    assert mounts()[0][-2:] == [str(disk), f"{tmp_path}/data"]


def test_a_disk_with_a_file_system_is_never_formatted(mount_disk, disk, mounts):
    subprocess.run(["mkfs.ext2", "-q", disk], check=True)
    before = disk.read_bytes()
    mount_disk(format=True)
    assert disk.read_bytes() == before
    assert len(mounts()) == 1


def test_a_disk_that_cannot_be_read_is_not_taken_for_blank(mount_disk, disk, mounts, program):
    program("wipefs", "sys.exit('wipefs: error: probing initialization failed')")
    with pytest.raises(BootError, match="probing initialization failed"):
        mount_disk(format=True)
    assert not any(disk.read_bytes())


def test_a_pods_disk_is_mounted_without_its_journal(mount_disk, disk, mounts):
    subprocess.run(["mkfs.ext4", "-q", disk], check=True)
    mount_disk("v6e-16", hosts=4)
    assert mounts()[0][:4] == ["-t", "auto", "-o", "ro,noload"]


def test_a_disk_that_never_appears_is_named(mount_disk, disk, pauses):
    disk.unlink()
    with pytest.raises(BootError, match="data disk 1 is not attached"):
        mount_disk()
