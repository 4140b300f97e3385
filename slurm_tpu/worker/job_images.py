"""Fetching the image that a job names with --container.

The Prolog leaves a request in the job's folder, and its tasks wait there for `root` or `error`.
The Prolog itself cannot wait, as srun would give up on the launch.
"""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread, Timer

from slurm_tpu.worker import containers, docker, image_mounts, kit
from slurm_tpu.worker.host import ThisHost
from slurm_tpu.worker.image_store import ImageStore
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.system import BootError, run, run_alone, write

log = logging.getLogger(__name__)

PAUSE = 0.05  # between looks for a request
SLOW_PULL = 10  # seconds, after which the job is also told in its output
# Ubuntu 24.04 forbids a user namespace to all but the programs that AppArmor knows.
NAMESPACE_BAN = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def prepare_host(private: Path) -> None:
    for folder in (private / containers.JOBS, containers.IMAGES):
        folder.mkdir(parents=True, exist_ok=True)
    (private / containers.JOBS / "lock").touch()  # so that tasks can tell if no server has it
    with suppress(OSError), NAMESPACE_BAN.open("r+") as ban:
        ban.write("0\n")


@dataclass(frozen=True)
class ImageServer:
    settings: Settings
    host: ThisHost
    private: Path

    @property
    def jobs(self) -> Path:
        return self.private / containers.JOBS

    def serve(self) -> None:
        """For ever. The lock tells waiting tasks, and a second server, that this one is alive."""
        run_alone(self.jobs / "lock", self._take_requests)

    def _take_requests(self) -> None:
        while True:
            for request in self.jobs.glob("*/request"):
                with suppress(FileNotFoundError):  # the job has just ended
                    job, image = request.read_text().split()
                    request.unlink()
                    Thread(target=self._answer, args=(request.parent, job, image)).start()
            time.sleep(PAUSE)

    def _answer(self, folder: Path, job: str, image: str) -> None:
        pulling = f"{image} is being pulled and unpacked"
        _tell(job, "comment", pulling)
        slow = Timer(SLOW_PULL, _tell, (job, "notify", pulling))
        if self.host.worker == 0:
            slow.start()
        try:
            name, answer = "root", str(self._prepare(folder, image))
            _tell(job, "comment", f"{image} is ready", pulling)  # unless another host has failed
        except Exception as error:  # whatever it is, the job must hear of it
            log.warning("job %s: %s", job, error, exc_info=not isinstance(error, BootError))
            cause = " ".join(str(error).split())
            name, answer = "error", f"{image} failed on {self.host.name}: {cause}"
            _tell(job, "comment", answer)
        slow.cancel()
        with suppress(FileNotFoundError):  # the job has ended
            (folder / "answer").write_text(f"{answer}\n")
            (folder / "answer").rename(folder / name)

    def _prepare(self, folder: Path, image: str) -> Path:
        """The image's files. What run_in_image.sh needs beside them goes in the job's folder."""
        root = ImageStore(containers.IMAGES, self._roots_in_use).root_of(image)
        image_mounts.make_mount_point(root, "/run", is_folder=True)
        shared = image_mounts.shared_paths(self.settings, self.host, self.private)
        points = {path: image_mounts.make_mount_point(root, path, shared[path]) for path in shared}
        if folder.exists():
            mounts = "".join(f"{path}\0{point}\0" for path, point in points.items())
            write(folder / "mounts", mounts.encode(), 0o644)
            kit.write_defaults(folder, self.settings, self.host, docker.image_env(image))
        return root

    def _roots_in_use(self) -> list[Path]:
        return [Path(path.read_text().strip()) for path in self.jobs.glob("*/root")]


def _tell(job: str, how: str, text: str, in_place_of: str = "") -> None:
    command = (f"{containers.KIT}/image_comment.sh", how, job, f"slurm-tpu: image {text}"[:900])
    try:
        run("docker", "exec", containers.SLURMD, *command, in_place_of)
    except BootError as error:
        log.warning("cannot tell job %s: %s", job, error)
