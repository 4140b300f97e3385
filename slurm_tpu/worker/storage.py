"""Mounting network storage and data disks on the host."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Callable
from urllib.parse import quote

from slurm_tpu.worker import nfs
from slurm_tpu.worker.settings import Disk, Settings, Share
from slurm_tpu.worker.system import LIB_DIR, BootError, TransientError, retry, run, write

log = logging.getLogger(__name__)

DISKS = Path("/dev/disk/by-id")
# Static programs, where their package puts them.
GCSFUSE = ("/usr/bin/gcsfuse", "/sbin/mount.gcsfuse")
# From 2.12, gcsfuse caches metadata for ever on TPU machine types. Unlike metadata_cache_ttl_secs,
# these names are known to every release, and yield to a limit in the admin's config_file.
BUCKET_CACHE_LIMIT = "stat_cache_ttl=60s,type_cache_ttl=60s"
_CACHE_LIMIT_OPTIONS = {"metadata_cache_ttl_secs", "stat_cache_ttl", "type_cache_ttl"}
# A journal cannot be replayed on a disk that is attached read-only.
READ_ONLY = {"ext3": "ro,noload", "ext4": "ro,noload", "xfs": "ro,norecovery"}


def on_host(settings: Settings, path: str) -> str:
    """Where the host keeps what the config calls `path`.

    Nothing is mounted on the host's own /home. Google's services read /home/tpu-runtime, and its
    guest agent would write accounts and SSH keys, under uids of its own, into the site's homes.
    """
    volumes: list[Disk | Share] = [*settings.disks, *settings.shares]
    homes = (volume.path for volume in volumes if is_within(volume.path, "/home"))
    return f"{LIB_DIR}{path}" if any(is_within(path, home) for home in homes) else path


def is_within(path: str, folder: str) -> bool:
    return Path(folder) in (Path(path), *Path(path).parents)


def mount_all(settings: Settings, run_dir: Path, from_image: Callable[[str], bytes]) -> None:
    """Mounts whatever this boot has not yet mounted, parents first."""
    volumes: list[Disk | Share] = [*settings.disks, *settings.shares]
    for volume in sorted(volumes, key=lambda volume: volume.path):
        mounted = run_dir / "mounted" / quote(volume.path, safe="")
        if mounted.exists():
            continue
        place = on_host(settings, volume.path)
        try:
            os.makedirs(place, exist_ok=True)
            if isinstance(volume, Disk):
                _mount_disk(replace(volume, path=place))
            else:
                _mount_share(volume, place, from_image)
        except (BootError, OSError) as error:
            raise BootError(f"cannot mount {volume.path}: {error}") from error
        write(mounted, b"", 0o600)


def _mount_share(share: Share, place: str, from_image: Callable[[str], bytes]) -> None:
    if not shutil.which(f"mount.{share.fs_type}"):
        if share.fs_type in nfs.TYPES and nfs.mount_without_client(share, place):
            return
        _add_client(share, from_image)
    options = _with_cache_limit(share.options) if share.fs_type == "gcsfuse" else share.options
    _mount(share.source, place, share.fs_type, options)


def _with_cache_limit(options: str) -> str:
    """Returns a bucket's options with a limit on its metadata cache, unless they have one."""
    names = {word.partition("=")[0].replace("-", "_") for word in options.split(",")}
    return options if names & _CACHE_LIMIT_OPTIONS else f"{options},{BUCKET_CACHE_LIMIT}"


def _add_client(share: Share, from_image: Callable[[str], bytes]) -> None:
    if share.fs_type in nfs.TYPES:
        nfs.install_client(share)
    elif share.fs_type == "gcsfuse":  # Ubuntu does not package it
        try:
            for path in GCSFUSE:
                write(Path(path), from_image(path), 0o755)
        except BootError as error:
            raise BootError(f"install gcsfuse in the worker image: {error}") from error


def _mount_disk(disk: Disk) -> None:
    device = retry(lambda: _device(disk))
    # wipefs only lists here. Unlike blkid, it tells a blank disk from one that it cannot read.
    found = run("wipefs", "--no-act", "--noheadings", "--output=TYPE", device).split()
    if found:
        options = READ_ONLY.get(found[0], "ro") if disk.read_only else ""
        _mount(device, disk.path, "auto", options)
    elif disk.format:
        log.info("formatting %s as %s", device, disk.fs_type)
        run("mkfs", "-t", disk.fs_type, device, timeout=900)
        _mount(device, disk.path, disk.fs_type, "")
        os.chmod(disk.path, 0o1777)  # or no job could write to it
    elif disk.may_be_blank:
        log.warning("%s has no file system, so %s stays empty", device, disk.path)
    else:
        raise BootError(f"data disk {disk.number} has no file system: `format: true` makes one")


def _device(disk: Disk) -> str:
    device = DISKS / f"google-persistent-disk-{disk.number}"
    if not device.exists():
        raise TransientError(f"data disk {disk.number} is not attached: there is no {device}")
    return str(device)


def _mount(source: str, path: str, fs_type: str, options: str) -> None:
    # mount.nfs keeps trying for two minutes, and then names the cause.
    run("mount", "-t", fs_type, "-o", options or "defaults", "--", source, path, timeout=240)
    log.info("mounted %s on %s", source, path)
