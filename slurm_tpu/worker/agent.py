"""One boot, from the startup script to a registered slurmd. Safe to run again at any time."""

from __future__ import annotations

import fcntl
import logging
import os
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Thread

from slurm_tpu.worker import (
    cleanup,
    containers,
    docker,
    expiry,
    hugepages,
    job_images,
    kit,
    link,
    metadata,
    names,
    packages,
    preemption,
    readiness,
    storage,
)
from slurm_tpu.worker.host import ThisHost, discover, with_name, worker_number
from slurm_tpu.worker.metadata import Reporter
from slurm_tpu.worker.settings import SETTINGS_KEY, Settings, parse
from slurm_tpu.worker.system import LIB_DIR, RUN_DIR, BootError, run_alone, write

log = logging.getLogger(__name__)

PRIVATE_DIR = RUN_DIR / "private"
STARTED = PRIVATE_DIR / "started"  # slurmd has been up in this boot, so -b must not be used again
MIN_KEY_BYTES = 32  # munged's own minimum
_PREEMPTIBLE_TIERS = ("spot", "preemptible")


def main() -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s slurm-tpu: %(message)s")
    os.umask(0o022)
    RUN_DIR.mkdir(mode=0o700, exist_ok=True)
    PRIVATE_DIR.mkdir(mode=0o700, exist_ok=True)
    try:
        tasks = {"watch": watch, "expire": expire, "images": serve_images, "cleanup": clean_up}
        return tasks.get("".join(sys.argv[1:]), boot)()
    except BootError as error:
        log.error("%s", error)
        return 1


def boot() -> int:
    with open(RUN_DIR / "boot.lock", "w") as lock, ThreadPoolExecutor(max_workers=16) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        worker = worker_number()
        this = Boot(worker, Reporter(worker or 0), pool)
        try:
            this.run()
        except Exception as error:
            expected = isinstance(error, BootError)
            message = str(error) if expected else repr(error)
            log.error("stage %s failed: %s", this.stage, message, exc_info=not expected)
            this.reporter.finish(this.stage, message)
            return 1
        this.reporter.finish("done")
        return 0


def watch() -> int:
    run_alone(RUN_DIR / "watch.lock", _watch_for_preemption)
    return 0


def _watch_for_preemption() -> None:
    signal_name = parse(metadata.attribute(SETTINGS_KEY)).preemption_signal
    relays = not worker_number()
    if signal_name:
        Thread(target=preemption.signal_on_each_notice, args=(PRIVATE_DIR, signal_name)).start()
    preemption.await_notice()
    preemption.record_notice(PRIVATE_DIR, relays)


def expire() -> int:
    settings = parse(metadata.attribute(SETTINGS_KEY))
    run_alone(RUN_DIR / "expire.lock", partial(expiry.watch, settings, STARTED, PRIVATE_DIR))
    return 0


def serve_images() -> int:
    settings = parse(metadata.attribute(SETTINGS_KEY))
    settings = replace(settings, tpu=with_name(settings.tpu))
    job_images.ImageServer(settings, discover(settings.tpu, worker_number()), PRIVATE_DIR).serve()
    return 0


def clean_up() -> int:
    cleanup.serve(parse(metadata.attribute(SETTINGS_KEY)), PRIVATE_DIR)
    return 0


@dataclass
class Boot:
    worker: int | None
    reporter: Reporter
    pool: ThreadPoolExecutor
    stage: str = "key"  # the one to blame for a failure

    def run(self) -> None:
        settings = parse(metadata.attribute(SETTINGS_KEY))
        self.pool.submit(packages.stop_upgrades)
        if settings.power_off_after:
            _leave_running("expire")
        settings = replace(settings, tpu=with_name(settings.tpu))
        host = discover(settings.tpu, self.worker)
        log.info("worker %d of %s is Slurm node %s", host.worker, settings.tpu.name, host.name)
        if settings.preemption_signal or settings.tpu.tier in _PREEMPTIBLE_TIERS:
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
        hugepages.turn_on(settings.tpu)
        with link.listening(settings.link, PRIVATE_DIR / "delivery") as delivery:
            self._prepare(settings, host, delivery)
            settings = delivery.result().added_to(settings)
            controllers = names.missing_controllers(settings.slurm)
            containers.write_shared_files(host, PRIVATE_DIR, controllers)
            self._start_services(settings, host)
            self._start_slurmd(settings, host, names.routes(settings.slurm, controllers))

    def _enter(self, stage: str) -> None:
        self.stage = stage
        self.reporter.progress(stage)

    def _install(self) -> None:
        self.stage = "install"
        if not packages.has_docker():
            self._enter("install")
            packages.install_docker()
        packages.await_docker()

    def _prepare(self, settings: Settings, host: ThisHost, delivery: Future[link.Delivery]) -> None:
        """Mount, fetch the key and pull images in parallel. The first failure ends the wait."""
        images = {settings.image, *(s.image for s in containers.services_here(settings, host))}
        pulls = self.pool.submit(self._pull, images)
        mounts = self.pool.submit(_mount, settings, pulls)
        key = self.pool.submit(_fetch_key, settings, mounts, delivery)
        pending = {"mounts": mounts, "key": key, "pull": pulls}
        while pending:
            stage = next(iter(pending))
            self._enter(stage)
            while stage in pending:
                wait(pending.values(), return_when=FIRST_COMPLETED)
                finished = [name for name, task in pending.items() if task.done()]
                # One that failed because another did has waited for it, and is not to blame.
                self.stage = min(finished, key=("pull", "mounts", "key").index)
                pending.pop(self.stage).result()

    def _pull(self, images: set[str]) -> None:
        # Containers of an earlier boot have its addresses and mounts.
        docker.remove(docker.our_containers())
        pulls = [self.pool.submit(docker.pull, image, RUN_DIR) for image in images]
        for pull in as_completed(pulls):
            pull.result()

    def _start_services(self, settings: Settings, host: ThisHost) -> None:
        services = containers.services_here(settings, host)
        if services:
            self._enter("services")
        for service in services:
            docker.start(containers.service(settings, host, service, PRIVATE_DIR))
        for service in services:
            if service.probe:
                readiness.await_service(containers.service_name(service), service.probe)

    def _start_slurmd(self, settings: Settings, host: ThisHost, routes: names.Routes) -> None:
        self._enter("slurmd")
        if settings.tpu_service:
            log.info(
                "TPU devices and privileged mode removed from the slurmd container, for service %s",
                settings.tpu_service.name,
            )
        if not host.devices:
            log.warning("this host has no /dev/accel* or /dev/vfio/* device")
        folder = LIB_DIR / "kit"
        kit.build(folder, settings, host, docker.image_env(settings.image))
        binds = containers.visible(settings, settings.binds, PRIVATE_DIR)
        read = partial(docker.read_file, settings.image, binds)
        hooks = kit.place_hooks(folder, settings.hooks, read, binds)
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
    if settings.slurm.auth == "munge" and len(key) < MIN_KEY_BYTES:
        raise BootError(f"the munge key has {len(key)} bytes; munged needs {MIN_KEY_BYTES}")
    write(PRIVATE_DIR / f"{settings.slurm.auth}.key", key, 0o400)


def _leave_running(task: str) -> None:
    """Start one of `main`'s tasks in its own session, as the startup script has to end."""
    with open(RUN_DIR / f"{task}.log", "ab") as output:
        subprocess.Popen(
            [sys.executable, "-I", sys.argv[0], task],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
