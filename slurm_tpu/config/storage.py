"""Resolves data disks and network shares, and checks where they are mounted."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import PurePosixPath

from msgspec.structs import replace

from slurm_tpu.config import resources
from slurm_tpu.config.document import Invalid, quoted
from slurm_tpu.config.model import THE_CONTROLLER, DataDisk, NetworkStorage, Nodeset
from slurm_tpu.config.shapes import Section

_DISKS_DIR = "/mnt/disks"


def data_disks(nodeset: Section, project: str, zone: str) -> dict[Section, DataDisk]:
    """Returns each disk by its section. `share_disks` may later make a disk read-only."""
    disks: dict[Section, DataDisk] = {}
    for section in nodeset.get("data_disks", ()):
        source = section.resolve("name", resources.disk, project, zone)
        if source is None:
            continue
        if any(disk.source == source for disk in disks.values()):
            section.refuse("name", "this disk is listed twice", "keep one")
            continue
        if section.get("format") and section.get("read_only"):
            section.refuse("format", "a read-only disk cannot be formatted", "remove one of them")
        if section.get("format") and section.get("mount") == "":
            section.refuse("format", "only a disk that is mounted is formatted", "set mount")
        disks[section] = section.build(
            DataDisk,
            source=source,
            read_only=section.get("read_only", False),
            mount=section.get("mount", f"{_DISKS_DIR}/{source.rpartition('/')[2]}"),
            may_be_blank=not section.written("mount") and not section.get("format"),
        )
    return disks


def attachments(nodesets: Sequence[Nodeset]) -> Counter[str]:
    """Returns how many VMs could attach each disk at once."""
    vms: Counter[str] = Counter()
    for nodeset in nodesets:
        vms.update({disk.source: nodeset.node_count for disk in nodeset.data_disks})
    return vms


def share_disks(
    disks: dict[Section, DataDisk], hosts: int, vms: Counter[str]
) -> tuple[DataDisk, ...]:
    """Returns the disks, read-only where several VMs would attach one, as Google requires."""
    shared = []
    for section, disk in disks.items():
        count = max(hosts, vms[disk.source])
        cause = f"{count} VMs would attach this disk, so it must be read-only"
        if count > 1 and section.get("format") and not disk.read_only:
            section.refuse("format", cause, "format and fill it from one VM first")
        if count > 1 and section.get("read_only") is False:
            section.refuse("read_only", cause, "for shared writing, use network_storage")
        shared.append(replace(disk, read_only=disk.read_only or count > 1))
    return tuple(shared)


def shares(parent: Section, controller: str) -> dict[Section, NetworkStorage]:
    sections = parent.get("network_storage", ())
    return {section: _share(section, controller) for section in sections}


def refuse_collisions(
    shares: dict[Section, NetworkStorage], disks: dict[Section, DataDisk]
) -> None:
    """Refuses a mount point that is / or that an earlier share or disk has taken."""
    points = [(section, "local_mount", share.local_mount) for section, share in shares.items()]
    points += [(section, "mount", disk.mount) for section, disk in disks.items()]
    taken: dict[str, Section] = {}
    for section, key, point in points:
        if point == "/":
            section.refuse(key, "nothing can be mounted over /", "choose a folder")
        elif point and taken.setdefault(point, section) is not section:
            cause = f"{point} is already taken by {taken[point].place.path}"
            section.refuse(key, cause, "choose another folder")


def refuse_key_on_bucket(auth: Section, nodesets: Sequence[Nodeset]) -> None:
    """Refuses a key file on a bucket, which any job can read with its host's token."""
    for key, path in auth.pick("munge_key_file", "slurm_key_file").items():
        volumes = (_volume_of(PurePosixPath(path), nodeset) for nodeset in nodesets)
        buckets = (each for each in volumes if isinstance(each, NetworkStorage) and each.is_bucket)
        if bucket := next(buckets, None):
            cause = f"{path} is on the bucket {bucket.remote_mount}, where every job can read it"
            fix = (
                "remove auth, and the controller hands the key to each host; "
                "then delete the file, and rotate the key"
            )
            auth.refuse(key, cause, fix)


def _volume_of(path: PurePosixPath, nodeset: Nodeset) -> NetworkStorage | DataDisk | None:
    """Returns the innermost share or disk that holds the path, on the host or in a container."""
    volumes: dict[str, NetworkStorage | DataDisk] = {
        **{share.local_mount: share for share in nodeset.network_storage},
        **{disk.mount: disk for disk in nodeset.data_disks},
    }
    mounts = chain(nodeset.container.mounts, *(service.mounts for service in nodeset.services))
    in_containers = (
        PurePosixPath(mount.source) / path.relative_to(mount.target)
        for mount in mounts
        if path.is_relative_to(mount.target)
    )
    folders = (str(folder) for each in (path, *in_containers) for folder in (each, *each.parents))
    return next((volumes[folder] for folder in folders if folder in volumes), None)


def _share(section: Section, controller: str) -> NetworkStorage:
    is_bucket = section.get("remote_mount", "").startswith("gs://")
    fs_type = section.get("fs_type", "gcsfuse" if is_bucket else "nfs")
    fs_type = "nfs" if fs_type == "filestore" else fs_type
    server = section.get("server_ip", "").replace(THE_CONTROLLER, controller)
    if section.written("fs_type") and not section.get("fs_type"):
        remote = None  # fs_type was refused, so the right form of remote_mount is unknown
    elif fs_type == "gcsfuse":
        remote, server = section.resolve("remote_mount", _bucket), ""
    elif not fs_type.startswith("nfs"):
        remote = section.resolve("remote_mount", _device)
    else:
        remote = section.resolve("remote_mount", _export)
        if not section.written("server_ip"):
            section.refuse("server_ip", "is required for NFS", "set the server's address")
    return section.build(
        NetworkStorage,
        server_ip=server,
        remote_mount=remote or "",
        local_mount=section.get("local_mount", ""),
        fs_type=fs_type,
    )


def _bucket(text: str) -> str:
    name = text.removeprefix("gs://").rstrip("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
        fix = "for a folder inside one, add only_dir=FOLDER to mount_options"
        raise Invalid(f"{quoted(text)} is not a bucket's name", fix)
    return name


def _device(text: str) -> str:
    if text.startswith("-") or not text.isprintable():
        raise Invalid(f"{quoted(text)} is not something that mount can take")
    return text


def _export(text: str) -> str:
    if ":" in text or not text.isprintable():
        raise Invalid(f"{quoted(text)} is not an export's path", "put the server in server_ip")
    return "/" + text.lstrip("/")
