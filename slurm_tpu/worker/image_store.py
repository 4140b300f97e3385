"""Jobs' own images on this host's disk: pulled, unpacked, and dropped when room is short.

Each has a folder, named for its id. Its `root` holds the files, and `pulled` says that Docker did
not have the image before us, so that its copy is ours to remove too.
"""

from __future__ import annotations

import errno
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection

from slurm_tpu.worker import docker
from slurm_tpu.worker.system import RUN_DIR, BootError, run

log = logging.getLogger(__name__)

SPARE = 0.1  # of the disk, for slurmd and the job's own files
LEAST_FREE = 0.02  # once no image is left to drop
_ID_PREFIX = "sha256:"


@dataclass(frozen=True)
class ImageStore:
    folder: Path
    in_use: Callable[[], Collection[Path]]  # the roots that jobs have

    def root_of(self, image: str) -> Path:
        """The files of the image that the name stands for now."""
        while True:
            try:
                return self._fetch(image)
            except BootError as error:
                # Docker and tar exit 1 whatever the cause, and have freed the room again by now.
                is_full = os.strerror(errno.ENOSPC).lower() in str(error).lower()
                if not (is_full and self._drop_oldest(but=image)):
                    raise

    def _fetch(self, image: str) -> Path:
        self._make_room(0, but=image)
        before = docker.image_ids()
        docker.pull(image, RUN_DIR)
        id_, size = docker.image_id_and_size(image)
        home = self.folder / id_[len(_ID_PREFIX) :]
        home.mkdir(exist_ok=True)
        home.touch()
        if id_ not in before:
            (home / "pulled").touch()
        if not (home / "root").exists():
            self._make_room(size, but=id_)
            _require_room(self.folder, image, size)
            _unpack(id_, home)
        return home / "root"

    def _folder_of(self, image: str) -> Path | None:
        try:
            return self.folder / docker.image_id_and_size(image)[0][len(_ID_PREFIX) :]
        except BootError:
            return None

    def _make_room(self, size: int, but: str) -> None:
        while True:
            disk = shutil.disk_usage(self.folder)
            if disk.free >= size + SPARE * disk.total or not self._drop_oldest(but):
                return

    def _drop_oldest(self, but: str) -> bool:
        """Drop the image that was used longest ago. False if there is none that may go."""
        kept = {self._folder_of(but), *(root.parent for root in self.in_use())}
        unused = [home for home in self.folder.iterdir() if home not in kept]
        if not unused:
            return False
        oldest = min(unused, key=lambda home: home.stat().st_mtime)
        log.info("the disk is filling: dropping image %s", oldest.name)
        if (oldest / "pulled").exists():
            with suppress(BootError):  # it has since become a running container's
                run("docker", "image", "rm", "--force", _ID_PREFIX + oldest.name)
        shutil.rmtree(oldest)
        return True


def _require_room(folder: Path, image: str, size: int) -> None:
    """Refuse to fill the disk, as slurmd would then drain the node."""
    disk = shutil.disk_usage(folder)
    if disk.free < size + LEAST_FREE * disk.total:
        raise BootError(f"{image} unpacks to {size >> 20} MiB, and {disk.free >> 20} MiB are free")


def _unpack(image: str, home: Path) -> None:
    """Write `root`, which every job can see, so with nothing in it that could give privilege."""
    with tempfile.TemporaryDirectory(dir=home) as private:
        root = Path(private, "root")
        root.mkdir()
        docker.export(image, root)
        timeout = docker.PULL_TIMEOUT
        run("find", str(root), "!", "-type", "f,d,l", "-delete", timeout=timeout)
        run("chmod", "--recursive", "a+rX,go-w,a-s", str(root), timeout=timeout)
        if not (home / "root").exists():  # or a cancelled job's turn has just finished
            root.rename(home / "root")
