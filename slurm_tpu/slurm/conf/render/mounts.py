"""Where a job on a nodeset can write files that outlive its TPU."""

from pathlib import PurePosixPath

from slurm_tpu.config.model import Mount, Nodeset

_Mounts = dict[PurePosixPath, bool]


def container_mounts(nodeset: Nodeset) -> dict[str, bool]:
    """Returns each mount point that a job sees, and whether it is writable and outlives the TPU.

    A mount that keeps nothing is listed too, because it may cover a part of one that does.
    """
    on_host = _host_mounts(nodeset)
    mounts = dict(on_host)
    for mount in nodeset.container.mounts:
        mounts |= _bound(mount, on_host)
    return {str(folder): kept for folder, kept in sorted(mounts.items())}


def _host_mounts(nodeset: Nodeset) -> _Mounts:
    disks = {PurePosixPath(d.mount): not d.read_only for d in nodeset.data_disks if d.mount}
    return disks | {
        PurePosixPath(share.local_mount): _is_writable(share.mount_options)
        for share in nodeset.network_storage
    }


def _is_writable(mount_options: str) -> bool:
    modes = [option for option in mount_options.split(",") if option in ("ro", "rw")]
    return modes[-1:] != ["ro"]


def _bound(mount: Mount, on_host: _Mounts) -> _Mounts:
    """Returns what one of `container.mounts` shows: its source, and the host's mounts below it."""
    source, target = PurePosixPath(mount.source), PurePosixPath(mount.target)
    holder = next((folder for folder in (source, *source.parents) if folder in on_host), None)
    shown = {target: holder is not None and on_host[holder]}
    for folder, kept in on_host.items():
        if folder.is_relative_to(source):
            shown[target / folder.relative_to(source)] = kept
    return {folder: kept and not mount.read_only for folder, kept in shown.items()}
