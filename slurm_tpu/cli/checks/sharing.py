"""Would a backup controller see the same state folder, and the same locks?"""

import os
import re
from pathlib import Path

from msgspec import Struct

from slurm_tpu.cli.checks.findings import Finding, error, ok

MOUNTS = Path("/proc/self/mounts")

_SHARED_TYPES = ("nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "gfs2", "ocfs2", "wekafs")
_LOCAL_LOCKS = re.compile(r"nolock|noflock|localflock|local_lock=(all|flock|posix)")
_FIX = "put state_dir on storage that both controllers mount with locking, as StateSaveLocation is"


class MountEntry(Struct, frozen=True):
    point: Path
    fs_type: str
    options: tuple[str, ...]


def check_sharing(state_dir: str, state_save_location: str | None, mounts: str) -> Finding:
    """Check that a backup controller would share `state_dir` and its locks.

    Slurm itself needs StateSaveLocation to be shared, so its file system is taken to be.
    """
    mount = _mount_of(state_dir, mounts)
    local_locks = [option for option in mount.options if _LOCAL_LOCKS.fullmatch(option)]
    if local_locks or mount.fs_type == "fuse.gcsfuse":
        how = ",".join(local_locks) or mount.fs_type
        message = f"{mount.point} is mounted {how}, so the backup controller cannot see its locks"
        return error("state_dir", message, _FIX)
    with_slurms = bool(state_save_location) and mount == _mount_of(
        state_save_location or "", mounts
    )
    if mount.fs_type in _SHARED_TYPES or (with_slurms and mount.point != Path("/")):
        return ok("state_dir", f"it is on {mount.point}; the backup controller must mount that too")
    message = f"there is a backup controller, but {state_dir} is on a local {mount.fs_type} disk"
    return error("state_dir", message, _FIX)


def _mount_of(path: str, mounts: str) -> MountEntry:
    real = Path(os.path.realpath(path))
    containing = [
        mount for mount in map(_parse, mounts.splitlines()) if real.is_relative_to(mount.point)
    ]
    # Of two at one point, the later covers the earlier.
    unknown = MountEntry(Path("/"), "unknown", ())
    return max(reversed(containing), key=lambda mount: len(mount.point.parts), default=unknown)


def _parse(line: str) -> MountEntry:
    _, point, fs_type, options, *_ = line.split(" ")
    unescaped = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
    return MountEntry(Path(unescaped), fs_type, tuple(options.split(",")))
