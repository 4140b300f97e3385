"""The boot images and the worker image of the virtual machines. Each is built once, and cached."""

import os
import shutil
import zlib
from pathlib import Path

from filelock import FileLock

from slurm_tpu import share
from slurm_tpu.sandbox.namespace import CommandRunner
from slurm_tpu.sandbox.suites import CACHE

HERE = Path(__file__).parent


def boot_image(has_docker):
    """The folder with `disk`, `kernel`, `initrd` and `mirror`."""
    packages = ("docker.io", "docker-cli") if has_docker else ()
    return _built("build_boot_image.sh", packages, sorted((HERE / "guest").rglob("*")))


def worker_image(suite):
    """What `docker save` gave for our Dockerfile, with the Slurm version of that Debian suite."""
    return _built("build_worker_image.sh", (share.DOCKERFILE, suite), []) / "image.tar"


def _built(script, arguments, more_inputs):
    """Its name hashes its inputs, so an edit of the Dockerfile builds the image again."""
    inputs = (HERE / script, *arguments, *more_inputs)
    parts = [
        each.encode() if isinstance(each, str) else each.read_bytes() if each.is_file() else b""
        for each in inputs
    ]
    home = CACHE / f"{Path(script).stem.removeprefix('build_')}-{zlib.crc32(b''.join(parts)):08x}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not home.exists():
            _build(home, HERE / script, arguments)
    return home


def _build(home, script, arguments):
    partial = home.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    proxies = {name: value for name, value in os.environ.items() if name.endswith("_proxy")}
    own_mounts = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
    try:
        CommandRunner(env=proxies).run(*own_mounts, script, partial, *arguments, timeout=3600)
        partial.rename(home)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
