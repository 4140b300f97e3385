"""What a job in its own image still has of the slurmd container, and where."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath

from slurm_tpu.worker import containers
from slurm_tpu.worker.host import ThisHost
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.storage import is_within
from slurm_tpu.worker.system import BootError

_FOLDERS = ("/dev", "/proc", "/sys", "/tmp", "/var/tmp")
_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/passwd", "/etc/group")
_FOR_SLURM = ("/run/munge", "/run/slurm", containers.NOTICES, containers.KIT)
_DOCKER_SOCKET = "/run/docker.sock"
_MOST_LINKS = 40  # as the kernel follows


def shared_paths(settings: Settings, host: ThisHost, private: Path) -> dict[str, bool]:
    """Each path in the slurmd container, and whether it is a folder. It brings all below it."""
    binds = containers.visible(settings, settings.binds, private)
    plugins = (private / "plugins").read_text().strip()
    paths = {
        **dict.fromkeys([*_FILES, *settings.includes, settings.slurm.munge_socket], False),
        **dict.fromkeys([*_FOLDERS, *_FOR_SLURM, plugins], True),
        containers.spool_dir(settings, host): True,
        **{
            bind.target: os.path.isdir(bind.source)
            for bind in binds
            if not is_within(_DOCKER_SOCKET, os.path.realpath(bind.source))
        },
    }
    return {
        path: is_folder
        for path, is_folder in paths.items()
        if path.startswith("/") and not any(str(up) in paths for up in PurePosixPath(path).parents)
    }


def make_mount_point(root: Path, path: str, is_folder: bool) -> Path:
    """Create `path` in an image's files, and return where it is."""
    folder, name = os.path.split(path)
    # A link at the very end could lead to where another mount will be.
    point = within(root, folder) / name
    if point.is_symlink() or (point.is_file() and is_folder):
        point.unlink()
    (point if is_folder else point.parent).mkdir(parents=True, exist_ok=True)
    if not point.exists():
        point.touch()
    return point


def within(root: Path, path: str) -> Path:
    """Where `path` leads if `root` is `/`. The image's links must never lead root out of it."""
    here, left, links = root, list(PurePosixPath(path).parts), 0
    while left:
        part = left.pop(0)
        if part.startswith("/") or part == "..":
            here = here.parent if part == ".." and here != root else root
        elif (here / part).is_symlink():
            left[:0], links = PurePosixPath(os.readlink(here / part)).parts, links + 1
        else:
            here /= part
        if links > _MOST_LINKS:
            raise BootError(f"{path} is a loop of links in the image")
    return here
