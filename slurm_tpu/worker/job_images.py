"""Pulling and unpacking the image that a job names with --container.

The Prolog leaves a request in the job's folder, and the job's tasks wait there for the file `root`
or `error`. The Prolog itself cannot wait, because srun would give up on the launch.
"""

from __future__ import annotations

import errno
import logging
import os
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from threading import Lock, Thread, Timer
from typing import Callable, Collection

from slurm_tpu.worker import containers, docker, protocol
from slurm_tpu.worker.metadata import ThisHost
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.system import RUN_DIR, BootError, is_within, run, run_alone, write

log = logging.getLogger(__name__)

# What a job in its own image still has of the slurmd container.
_SHARED_FOLDERS = ("/dev", "/proc", "/sys", "/tmp", "/var/tmp")
_SHARED_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/passwd", "/etc/group")
_FOR_SLURM = ("/run/munge", "/run/slurm", protocol.NOTICES, protocol.KIT)
_DOCKER_SOCKET = "/run/docker.sock"
_MOST_LINKS = 40  # in one path, which is the kernel's limit

_FREE_SHARE = 0.1  # of the disk, to keep free for slurmd and the jobs' own files
_LEAST_FREE_SHARE = 0.02  # of the disk, when no image is left to drop
_ID_PREFIX = "sha256:"

_PAUSE = 0.05  # seconds between two checks for requests
_SLOW_PULL = 10  # seconds, after which the job is also told in its output
# Ubuntu 24.04 forbids a user namespace to all but the programs that AppArmor knows.
_NAMESPACE_BAN = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def prepare_host(private: Path) -> None:
    for folder in (private / containers.JOBS, containers.IMAGES):
        folder.mkdir(parents=True, exist_ok=True)
    (private / containers.JOBS / "lock").touch()  # tasks test it to see if the server is alive
    with suppress(OSError), _NAMESPACE_BAN.open("r+") as ban:
        ban.write("0\n")


@dataclass(frozen=True)
class ImageServer:
    settings: Settings
    host: ThisHost
    private: Path
    _locks: dict[str, Lock] = field(default_factory=lambda: defaultdict(Lock))  # by image

    @property
    def jobs(self) -> Path:
        return self.private / containers.JOBS

    def serve(self) -> None:
        """Answers requests for ever, under a lock that shows that this server is alive."""
        run_alone(self.jobs / "lock", self._take_requests)

    def _take_requests(self) -> None:
        while True:
            for request in self.jobs.glob("*/request"):
                with suppress(FileNotFoundError):  # the job has just ended
                    job, image = request.read_text().split()
                    request.unlink()
                    Thread(target=self._answer, args=(request.parent, job, image)).start()
            time.sleep(_PAUSE)

    def _answer(self, folder: Path, job: str, image: str) -> None:
        pulling = f"{image} is being pulled and unpacked"
        _tell_job(job, "comment", pulling)
        slow = Timer(_SLOW_PULL, _tell_job, (job, "notify", pulling))
        if self.host.worker == 0:
            slow.start()
        try:
            name, answer = "root", str(self._prepare(folder, image))
            _tell_job(
                job, "comment", f"{image} is ready", pulling
            )  # unless another host has failed
        except Exception as error:  # the job waits for an answer, whatever fails
            log.warning("job %s: %s", job, error, exc_info=not isinstance(error, BootError))
            cause = " ".join(str(error).split())
            name, answer = "error", f"{image} failed on {self.host.name}: {cause}"
            _tell_job(job, "comment", answer)
        slow.cancel()
        with suppress(FileNotFoundError):  # the job has ended
            (folder / "answer").write_text(f"{answer}\n")
            (folder / "answer").rename(folder / name)

    def _prepare(self, folder: Path, image: str) -> Path:
        """Writes the job's files for run_in_image.sh, and returns its image's root."""
        shared = _shared_paths(self.settings, self.host, self.private)
        with self._locks[image]:  # jobs that share the host mostly share their image too
            root = ImageStore(containers.IMAGES, self._roots_in_use).root_of(image)
            make_mount_point(root, "/run", is_folder=True)
            points = {path: make_mount_point(root, path, shared[path]) for path in shared}
        if folder.exists():
            mounts = "".join(f"{path}\0{point}\0" for path, point in points.items())
            write(folder / "mounts", mounts.encode(), 0o644)
            containers.write_defaults(folder, self.settings, self.host, docker.image_env(image))
        return root

    def _roots_in_use(self) -> list[Path]:
        roots = []
        for path in self.jobs.glob("*/root"):
            with suppress(FileNotFoundError):  # a job that shared the host has just ended
                roots.append(Path(path.read_text().strip()))
        return roots


def make_mount_point(root: Path, path: str, is_folder: bool) -> Path:
    """Creates `path` in an image's files, and returns where that is on the host."""
    folder, name = os.path.split(path)
    # A link at the very end could lead to where another mount will be.
    point = _resolve_in_image(root, folder) / name
    if point.is_symlink() or (point.is_file() and is_folder):
        point.unlink()
    (point if is_folder else point.parent).mkdir(parents=True, exist_ok=True)
    if not point.exists():
        point.touch()
    return point


@dataclass(frozen=True)
class ImageStore:
    """Keeps jobs' images on the host's disk, and drops the oldest when the disk fills.

    Each image has a folder that is named for its id. In it, `root` holds the files. `pulled` exists
    if Docker did not have the image before, so that Docker's copy may be removed too.
    """

    folder: Path
    in_use: Callable[[], Collection[Path]]  # the roots that jobs have

    def root_of(self, image: str) -> Path:
        """Pulls and unpacks the image, and returns the folder that holds its files."""
        while True:
            try:
                return self._fetch(image)
            except BootError as error:
                # Docker and tar exit 1 whatever the cause, and have freed the room again by now.
                is_full = os.strerror(errno.ENOSPC).lower() in str(error).lower()
                if not (is_full and self._drop_oldest(spared=image)):
                    raise

    def _fetch(self, image: str) -> Path:
        self._make_room(0, spared=image)
        before = docker.image_ids()
        docker.pull(image, RUN_DIR)
        id_ = docker.image_id(image)
        home = self.folder / id_[len(_ID_PREFIX) :]
        home.mkdir(exist_ok=True)
        home.touch()
        if id_ not in before:
            (home / "pulled").touch()
        if not (home / "root").exists():
            size = docker.unpacked_size(id_)
            self._make_room(size, spared=id_)
            _require_room(self.folder, image, size)
            _unpack(id_, home)
        return home / "root"

    def _folder_of(self, image: str) -> Path | None:
        try:
            return self.folder / docker.image_id(image)[len(_ID_PREFIX) :]
        except BootError:
            return None

    def _make_room(self, size: int, spared: str) -> None:
        while True:
            disk = shutil.disk_usage(self.folder)
            if disk.free >= size + _FREE_SHARE * disk.total or not self._drop_oldest(spared):
                return

    def _drop_oldest(self, spared: str) -> bool:
        """Drops the unused image that was used longest ago. Returns whether there was one."""
        kept = {self._folder_of(spared), *(root.parent for root in self.in_use())}
        unused = [home for home in self.folder.iterdir() if home not in kept]
        if not unused:
            return False
        oldest = min(unused, key=lambda home: home.stat().st_mtime)
        log.info("the disk is filling: dropping image %s", oldest.name)
        if (oldest / "pulled").exists():
            with suppress(BootError):  # a running container may use it by now
                run("docker", "image", "rm", "--force", _ID_PREFIX + oldest.name)
        shutil.rmtree(oldest)
        return True


def _shared_paths(settings: Settings, host: ThisHost, private: Path) -> dict[str, bool]:
    """Returns the slurmd container's paths that a job's image gets, and which are folders.

    A path below another is left out, because a mount brings everything below it.
    """
    binds = containers.visible_binds(settings, settings.binds, private)
    plugins = (private / protocol.PLUGINS).read_text().strip()
    paths = {
        **dict.fromkeys([*_SHARED_FILES, *settings.includes, settings.slurm.munge_socket], False),
        **dict.fromkeys([*_SHARED_FOLDERS, *_FOR_SLURM, plugins], True),
        containers.spool_dir(settings, host): True,
        **containers.paths_for_jobs(settings, host),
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


def _resolve_in_image(root: Path, path: str) -> Path:
    """Returns where `path` leads if `root` is `/`, so that no link leads out of the image."""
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


def _require_room(folder: Path, image: str, size: int) -> None:
    """Raises BootError if the image would fill the disk, as slurmd would then drain the node."""
    disk = shutil.disk_usage(folder)
    if disk.free < size + _LEAST_FREE_SHARE * disk.total:
        raise BootError(f"{image} unpacks to {size >> 20} MiB, and {disk.free >> 20} MiB are free")


def _unpack(image: str, home: Path) -> None:
    """Unpacks an image into `home/root`, with no setuid bit, device or user-writable file."""
    with tempfile.TemporaryDirectory(dir=home) as private:
        root = Path(private, "root")
        root.mkdir()
        docker.export(image, root)
        timeout = docker.PULL_TIMEOUT
        run("find", str(root), "!", "-type", "f,d,l", "-delete", timeout=timeout)
        run("chmod", "--recursive", "a+rX,go-w,a-s", str(root), timeout=timeout)
        if not (home / "root").exists():  # a thread for a cancelled job may just have made it
            root.rename(home / "root")


def _tell_job(job: str, how: str, text: str, in_place_of: str = "") -> None:
    command = (f"{protocol.KIT}/image_comment.sh", how, job, f"{protocol.IMAGE}{text}"[:900])
    try:
        run("docker", "exec", containers.SLURMD, *command, in_place_of)
    except BootError as error:
        log.warning("cannot tell job %s: %s", job, error)
