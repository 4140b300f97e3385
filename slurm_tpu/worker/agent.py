"""A host's boot, from the startup script to a registered slurmd. It is safe to run again."""

from __future__ import annotations

import fcntl
import logging
import os
import socket
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Callable

from slurm_tpu.worker import (
    chips,
    cleanup,
    containers,
    docker,
    expiry,
    job_images,
    link,
    metadata,
    preemption,
    protocol,
    readiness,
    sharing,
    storage,
    system,
)
from slurm_tpu.worker.metadata import Reporter, ThisHost, discover, with_name, worker_number
from slurm_tpu.worker.monitor import Monitor
from slurm_tpu.worker.protocol import Stage
from slurm_tpu.worker.settings import SETTINGS_KEY, Settings, parse
from slurm_tpu.worker.system import LIB_DIR, RUN_DIR, BootError, run_alone, write

log = logging.getLogger(__name__)

PRIVATE_DIR = RUN_DIR / "private"
STARTED = PRIVATE_DIR / protocol.STARTED
_MIN_KEY_BYTES = 32  # munged's own minimum


def main() -> int:
    """Boots the host, or runs the background task that the argument names."""
    os.umask(0o022)
    RUN_DIR.mkdir(mode=0o700, exist_ok=True)
    PRIVATE_DIR.mkdir(mode=0o700, exist_ok=True)
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if len(sys.argv) == 1:  # a task's output already goes to a file there
        handlers.append(logging.FileHandler(RUN_DIR / "boot.log"))
    form = "%(asctime)s slurm-tpu: %(message)s"
    logging.basicConfig(level=logging.INFO, format=form, handlers=handlers)
    tasks: dict[str, Callable[[Settings], None]] = {
        "link": _serve_controller,
        "watch": _watch_for_preemption,
        "expire": _expire,
        "images": _serve_images,
        "cleanup": partial(cleanup.serve, private=PRIVATE_DIR),
    }
    if len(sys.argv) == 1:
        return boot()
    try:
        tasks[sys.argv[1]](parse(metadata.attribute(SETTINGS_KEY)))
    except BootError as error:
        log.error("%s", error)
        return 1
    return 0


def boot() -> int:
    """Boots the host and reports the outcome. Returns the exit status."""
    with open(RUN_DIR / "boot.lock", "w") as lock, ThreadPoolExecutor(max_workers=16) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        worker = worker_number()
        this = _Boot(worker, Reporter(worker or 0), pool)
        try:
            this.run()
        except Exception as error:
            expected = isinstance(error, BootError)
            message = str(error) if expected else repr(error)
            log.error("stage %s failed: %s", this.stage.value, message, exc_info=not expected)
            this.reporter.finish(this.stage, message)
            return 1
        this.reporter.finish(Stage.DONE)
        return 0


def _open_link(needed: bool) -> None:
    """Opens the link's port, and leaves a task to answer on it even if this boot fails."""
    try:
        with link.listen() as port:
            _leave_running("link", port.fileno())
    except BootError as error:
        if (RUN_DIR / "link.log").exists():
            return  # the task of an earlier run of the startup script has the port
        if needed:
            raise
        log.warning("%s", error)


def _serve_controller(settings: Settings) -> None:
    assert settings.link
    monitor = Monitor(settings.tpu.chips, partial(sharing.claims, PRIVATE_DIR))
    listener = link.Listener(settings.link, _delivery_file(), monitor.answer)
    Thread(target=monitor.sample_for_ever, daemon=True).start()
    listener.serve(socket.socket(fileno=sys.stdin.fileno()))


def _delivery_file() -> Path:
    return PRIVATE_DIR / "delivery"


def _watch_for_preemption(settings: Settings) -> None:
    watch = partial(preemption.watch, PRIVATE_DIR, settings)
    run_alone(RUN_DIR / "watch.lock", watch)


def _expire(settings: Settings) -> None:
    run_alone(RUN_DIR / "expire.lock", partial(expiry.watch, settings, STARTED, PRIVATE_DIR))


def _serve_images(settings: Settings) -> None:
    settings = replace(settings, tpu=with_name(settings.tpu))
    job_images.ImageServer(settings, discover(settings.tpu, worker_number()), PRIVATE_DIR).serve()


@dataclass
class _Boot:
    worker: int | None
    reporter: Reporter
    pool: ThreadPoolExecutor
    stage: Stage = Stage.KEY  # the stage that a failure is reported under

    def run(self) -> None:
        settings = parse(metadata.attribute(SETTINGS_KEY))
        self.pool.submit(system.stop_upgrades)
        if settings.link:
            _open_link(settings.link.is_needed)
        if settings.power_off_after:
            _leave_running("expire")
        settings = replace(settings, tpu=with_name(settings.tpu))
        host = discover(settings.tpu, self.worker)
        log.info("worker %d of %s is Slurm node %s", host.worker, settings.tpu.name, host.name)
        _leave_running("watch")
        if settings.job_images:
            job_images.prepare_host(PRIVATE_DIR)
            _leave_running("images")
        cleanup.prepare_host(PRIVATE_DIR)
        _leave_running("cleanup")
        if settings.tpu.api == "compute":
            self._install()
        if _slurmd_is_up():
            log.info("slurmd is already running: leaving it alone")
            return
        system.turn_on_huge_pages(settings.tpu.accelerator_type)
        controllers = containers.missing_controllers(settings.slurm)
        settings = storage.with_server_addresses(settings, controllers)
        with link.awaiting(settings.link, _delivery_file()) as delivery:
            self._prepare(settings, host, delivery)
            settings = delivery.result().added_to(settings)
            self.stage = Stage.CHIPS
            chips.await_all(settings.tpu.chips)
            host = replace(host, devices=metadata.find_devices())
            containers.write_shared_files(host, PRIVATE_DIR, controllers)
            self._start_services(settings, host)
            self._start_slurmd(
                settings, host, readiness.controller_routes(settings.slurm, controllers)
            )

    def _enter(self, stage: Stage) -> None:
        self.stage = stage
        self.reporter.progress(stage)

    def _install(self) -> None:
        self.stage = Stage.INSTALL
        if not docker.is_installed():
            self._enter(Stage.INSTALL)
            docker.install()
        docker.await_daemon()

    def _prepare(self, settings: Settings, host: ThisHost, delivery: Future[link.Delivery]) -> None:
        """Mounts storage, fetches the key and pulls images in parallel, until one fails."""
        images = {settings.image, *(s.image for s in containers.services_here(settings, host))}
        pulls = self.pool.submit(self._pull, images)
        mounts = self.pool.submit(_mount, settings, pulls)
        key = self.pool.submit(_fetch_key, settings, mounts, delivery)
        pending = {Stage.MOUNTS: mounts, Stage.KEY: key, Stage.PULL: pulls}
        while pending:
            stage = next(iter(pending))
            self._enter(stage)
            while stage in pending:
                wait(pending.values(), return_when=FIRST_COMPLETED)
                finished = [name for name, task in pending.items() if task.done()]
                # The key may need a mount, and a mount may need the image. Report the first cause.
                self.stage = min(finished, key=(Stage.PULL, Stage.MOUNTS, Stage.KEY).index)
                pending.pop(self.stage).result()

    def _pull(self, images: set[str]) -> None:
        # Containers from an earlier boot still have that boot's addresses and mounts.
        docker.remove(docker.our_containers())
        pulls = [self.pool.submit(docker.pull, image, RUN_DIR) for image in images]
        for pull in as_completed(pulls):
            pull.result()

    def _start_services(self, settings: Settings, host: ThisHost) -> None:
        services = containers.services_here(settings, host)
        if services:
            self._enter(Stage.SERVICES)
        for service in services:
            docker.start(containers.service(settings, host, service, PRIVATE_DIR))
        for service in services:
            if service.probe:
                readiness.await_service(containers.service_name(service), service.probe)

    def _start_slurmd(self, settings: Settings, host: ThisHost, routes: readiness.Routes) -> None:
        self._enter(Stage.SLURMD)
        if settings.tpu_service:
            log.info(
                "TPU devices and privileged mode removed from the slurmd container, for service %s",
                settings.tpu_service.name,
            )
        if not host.devices:
            log.warning("this host has no /dev/accel* or /dev/vfio/* device")
        folder = LIB_DIR / "kit"
        containers.build_kit(folder, settings, host, docker.image_env(settings.image))
        binds = containers.visible_binds(settings, settings.binds, PRIVATE_DIR)
        read = partial(docker.read_file, settings.image, binds)
        hooks = containers.place_hooks(folder, settings.hooks, read, binds)
        docker.start(containers.slurmd(settings, host, folder, PRIVATE_DIR, hooks))
        readiness.await_slurmd(containers.SLURMD, settings.slurm.auth, routes)
        STARTED.touch()
        if settings.power_off_after:
            expiry.record_registration()
        log.info("slurmd is up")


def _slurmd_is_up() -> bool:
    return (
        STARTED.exists()
        and containers.SLURMD in docker.our_containers()
        and docker.state(containers.SLURMD).running
    )


def _mount(settings: Settings, pulls: Future[None]) -> None:
    def from_image(path: str) -> bytes:
        pulls.result()
        return docker.read_file(settings.image, [], path)

    storage.mount_all(settings, RUN_DIR, from_image)


def _fetch_key(settings: Settings, mounts: Future[None], delivery: Future[link.Delivery]) -> None:
    key = delivery.result().key_bytes
    if settings.key_file:
        mounts.result()
        try:
            key = Path(storage.on_host(settings, settings.key_file)).read_bytes()
        except OSError as error:
            raise BootError(f"cannot read {settings.key_file}: {error.strerror}") from error
    elif settings.key_url:
        key = metadata.secret(settings.key_url)
    if settings.slurm.auth == "munge" and len(key) < _MIN_KEY_BYTES:
        raise BootError(f"the munge key has {len(key)} bytes; munged needs {_MIN_KEY_BYTES}")
    write(PRIVATE_DIR / f"{settings.slurm.auth}.key", key, 0o400)


def _leave_running(task: str, stdin: int = subprocess.DEVNULL) -> None:
    """Starts one of `main`'s tasks in its own session, so that the startup script can end."""
    with open(RUN_DIR / f"{task}.log", "ab") as output:
        subprocess.Popen(
            [sys.executable, "-I", sys.argv[0], task],
            stdin=stdin,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
