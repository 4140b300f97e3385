"""Installing Docker and using its command line. Google's own containers share the daemon."""

from __future__ import annotations

import base64
import csv
import io
import json
import logging
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

from slurm_tpu.worker import metadata
from slurm_tpu.worker.settings import Bind
from slurm_tpu.worker.system import (
    BootError,
    TransientError,
    install_package,
    last_lines,
    retry,
    run,
)

log = logging.getLogger(__name__)

_LABEL = "slurm-tpu"
PULL_TIMEOUT = 3600
GOOGLE_REGISTRY = re.compile(r"([a-z]+\.)?gcr\.io|([a-z0-9-]+-)?docker\.pkg\.dev")
ERROR_LINE = re.compile("error|fatal", re.IGNORECASE)
_HOPELESS_PULL = re.compile(
    "not found|manifest unknown|name unknown|does not exist|invalid reference|no matching manifest"
    "|name invalid|denied|unauthorized|forbidden|no basic auth|no such host|no space left",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    command: list[str]  # replaces the image's entrypoint, unless empty
    env: dict[str, str]
    binds: list[Bind]
    options: list[str] = field(default_factory=list)
    restart: str = "on-failure"


@dataclass(frozen=True)
class State:
    running: bool
    exited: bool  # and Docker will not restart it
    restarts: int
    pid: int


def our_containers() -> list[str]:
    """Returns our containers' names. Starts dockerd, which some TPU runtimes leave stopped."""

    def listing() -> list[str]:
        try:
            return run(
                "docker", "ps", "-a", f"--filter=label={_LABEL}", "--format={{.Names}}"
            ).split()
        except BootError as error:
            with suppress(BootError):
                run("systemctl", "start", "docker")
            raise TransientError(f"Docker does not answer: {error}") from error

    return retry(listing)


def remove(names: list[str]) -> None:
    if names:
        run("docker", "rm", "--force", "--volumes", *names)


def start(container: Container) -> None:
    try:
        run("docker", "run", *run_arguments(container))
    except BootError as error:
        raise BootError(f"cannot start container {container.name}: {error}") from error


def run_arguments(container: Container) -> list[str]:
    return [
        "--detach",
        f"--name={container.name}",
        f"--label={_LABEL}",
        "--network=host",
        f"--restart={container.restart}",
        "--log-driver=json-file",
        "--log-opt=max-size=20m",
        "--log-opt=max-file=3",
        *container.options,
        *(f"--env={name}={value}" for name, value in container.env.items()),
        *map(_mount_option, container.binds),
        *(f"--entrypoint={program}" for program in container.command[:1]),
        "--",
        container.image,
        *container.command[1:],
    ]


def state(name: str) -> State:
    form = "--format={{.State.Status}} {{.RestartCount}} {{.State.Pid}}"
    status, restarts, pid = run("docker", "container", "inspect", form, name).split()
    return State(status == "running", status in ("exited", "dead"), int(restarts), int(pid))


def inspect(name: str) -> Any:
    return json.loads(run("docker", "container", "inspect", name))[0]


@contextmanager
def original_files(image: str) -> Iterator[Path]:
    """Yields the root of a new, idle container of the image, with any storage driver."""
    options = ("--detach", f"--label={_LABEL}", "--network=none", "--no-healthcheck", "--user=0:0")
    idle = ("--entrypoint=/bin/sh", "--", image, "-c", "sleep 3600")
    created = run("docker", "run", *options, *idle).strip()
    try:
        yield Path(f"/proc/{state(created).pid}/root")
    finally:
        remove([created])


def output(name: str, lines: int) -> str:
    return run("docker", "logs", f"--tail={lines}", name, with_stderr=True)


def last_output(name: str) -> str:
    """Returns a container's last errors, or else its last lines, without repeats."""
    lines = list(dict.fromkeys(output(name, lines=40).splitlines()))
    errors = [line for line in lines if ERROR_LINE.search(line)]
    return last_lines("\n".join(errors or lines))


def read_file(image: str, binds: list[Bind], path: str) -> bytes:
    """Returns a file's content as a container with this image and these mounts would see it."""
    with tempfile.TemporaryDirectory() as folder, _unstarted(image, *binds) as created:
        run("docker", "cp", "--follow-link", f"{created}:{path}", f"{folder}/file")
        return Path(folder, "file").read_bytes()


def image_env(image: str) -> dict[str, str]:
    listed = run("docker", "image", "inspect", "--format={{json .Config.Env}}", "--", image)
    pairs = (entry.partition("=") for entry in json.loads(listed) or ())
    return {name: value for name, _, value in pairs}


def image_ids() -> list[str]:
    return run("docker", "image", "ls", "--all", "--quiet", "--no-trunc").split()


def image_id(image: str) -> str:
    return run("docker", "image", "inspect", "--format={{.Id}}", "--", image).strip()


def unpacked_size(image: str) -> int:
    """Returns the bytes that an image's files take, which only a container of it can tell.

    In the containerd store, the image's own Size is its compressed size, or the sum of both.
    """
    with _unstarted(image) as container:
        inspect = ("docker", "container", "inspect", "--size", "--format={{.SizeRootFs}}")
        return int(run(*inspect, container, timeout=PULL_TIMEOUT))


def export(image: str, folder: Path) -> None:
    """Unpacks an image's files into `folder`, owned by root, without running any of them."""
    with _unstarted(image) as created:
        unpack = 'docker export "$1" | tar --extract --no-same-owner --directory "$2"'
        run("bash", "-o", "pipefail", "-c", unpack, "-", created, str(folder), timeout=PULL_TIMEOUT)


def pull(image: str, scratch: Path) -> None:
    """Pulls an image, and tries again after a failure that may pass.

    If the pull fails, the host's own copy is used only for a digest, because a tag may have moved.
    """

    def attempt() -> None:
        try:
            _pull_once(image, scratch)
        except BootError as error:
            if "@" in image and _is_here(image):
                log.warning("using this host's copy of %s: %s", image, error)
                return
            kind = BootError if _HOPELESS_PULL.search(str(error)) else TransientError
            raise kind(f"cannot pull {image}: {error}") from error

    retry(attempt)


def is_installed() -> bool:
    return shutil.which("docker") is not None


def install() -> None:
    try:
        install_package("docker.io")
        if not is_installed():  # Debian has packed the client apart since its release 13
            install_package("docker-cli")
    except BootError as error:
        fix = "give hosts a route to Ubuntu's mirrors, or a boot_image that has Docker"
        raise BootError(f"{fix}: {error}") from error


def await_daemon() -> None:
    """Waits for dockerd, which starts beside the startup script, or just after its install."""

    def ask() -> None:
        try:
            run("docker", "version", timeout=20)
        except BootError as error:
            raise TransientError(f"Docker does not answer: {error}") from error

    retry(ask, pauses=(0.2, 0.5, 1, 1, 2, 4, 8, 15, 30))


@contextmanager
def _unstarted(image: str, *binds: Bind) -> Iterator[str]:
    """Yields the id of a container that never runs, through which an image's files are read."""
    mounts = map(_mount_option, binds)
    created = run("docker", "create", f"--label={_LABEL}", *mounts, "--", image, "none").strip()
    try:
        yield created
    finally:
        remove([created])


def _mount_option(bind: Bind) -> str:
    # Docker reads this as CSV. Unlike --volume, it refuses a source that is missing.
    fields = ["type=bind", f"source={bind.source}", f"target={bind.target}"]
    row = io.StringIO()
    csv.writer(row).writerow([*fields, "readonly"] if bind.read_only else fields)
    return "--mount=" + row.getvalue().rstrip("\r\n")


def _pull_once(image: str, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        login = _login(image.partition("/")[0], Path(folder)) if "/" in image else []
        run("docker", *login, "pull", "--quiet", "--", image, timeout=PULL_TIMEOUT)


def _login(registry: str, folder: Path) -> list[str]:
    """Returns the options that log Docker in to a registry of Google's, and none for any other.

    The VM's token goes into a file in `folder`, which is private.
    """
    if not GOOGLE_REGISTRY.fullmatch(registry):
        return []
    try:
        token = metadata.access_token()
    except BootError as error:
        log.warning("pulling from %s without logging in: %s", registry, error)
        return []
    auth = base64.b64encode(f"oauth2accesstoken:{token}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {registry: {"auth": auth}}}))
    return [f"--config={folder}"]


def _is_here(image: str) -> bool:
    try:
        image_id(image)
    except BootError:
        return False
    return True
