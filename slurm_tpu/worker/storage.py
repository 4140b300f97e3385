"""Mounting network storage and data disks on the host.

NFS is mounted with the kernel alone where possible, because a host may have neither the NFS client
nor a route to install it. NFS 3 shares its locks only through the client's rpc.statd, so it needs
the client or `nolock`.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from typing import Callable
from urllib.parse import quote

from slurm_tpu.worker import system
from slurm_tpu.worker.settings import Disk, Settings, Share
from slurm_tpu.worker.system import LIB_DIR, BootError, TransientError, is_within, retry, run, write

log = logging.getLogger(__name__)

NFS_TYPES = ("nfs", "nfs4")
_NFS_TIMEOUT = 60
_NFS_VERSIONS = ("4.2", "4.1", "4.0", "3")
_VERSION_OPTION = re.compile(r"(?:vers=|nfsvers=|v)([0-9.]+)")
# These options need the NFS client's daemons.
_CLIENT_OPTION = re.compile(r"lock|sec=.*krb5.*|xprtsec=m?tls")
# These options are for mount.nfs itself, and not for the kernel.
_MOUNT_NFS_OPTION = re.compile(r"bg|fg|retry=.*")
# Through the kernel's newer interface, mount says the same of a missing export and a wrong version.
_PLAIN_MOUNT = ("env", "LIBMOUNT_FORCE_MOUNT2=always", "mount")
_REFUSED = re.compile("denied|No such file|does not exist|cannot mount .* read-only", re.IGNORECASE)

DISKS = Path("/dev/disk/by-id")
# The static programs of gcsfuse, at the paths where its package puts them.
GCSFUSE = ("/usr/bin/gcsfuse", "/sbin/mount.gcsfuse")
# From 2.12, gcsfuse caches metadata for ever on TPU machine types. Unlike metadata_cache_ttl_secs,
# these names are known to every release, and yield to a limit in the admin's config_file.
_BUCKET_CACHE_LIMIT = "stat_cache_ttl=60s,type_cache_ttl=60s"
_CACHE_LIMIT_OPTIONS = {"metadata_cache_ttl_secs", "stat_cache_ttl", "type_cache_ttl"}
# A journal cannot be replayed on a disk that is attached read-only.
READ_ONLY = {"ext3": "ro,noload", "ext4": "ro,noload", "xfs": "ro,norecovery"}


def mount_all(settings: Settings, run_dir: Path, from_image: Callable[[str], bytes]) -> None:
    """Mounts each share and disk that this boot has not yet mounted, parent folders first."""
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


def with_server_addresses(settings: Settings, addresses: dict[str, str]) -> Settings:
    """Returns the settings with an address for each share's server whose name does not resolve."""

    def at_address(share: Share) -> Share:
        server, _, export = share.source.partition(":/")
        if not (address := addresses.get(server)):
            return share
        return replace(
            share, source=f"[{address}]:/{export}" if ":" in address else f"{address}:/{export}"
        )

    return replace(settings, shares=list(map(at_address, settings.shares)))


def needs_client(fs_type: str, options: str) -> bool:
    """Returns whether an NFS mount's options show that the kernel alone cannot make it."""
    words = options.split(",")
    only_local_locks = not any(_keeps_locks(each, words) for each in _nfs_versions(fs_type, words))
    return only_local_locks or any(map(_CLIENT_OPTION.fullmatch, words))


def on_host(settings: Settings, path: str) -> str:
    """Returns the path at which the host has what the config calls `path`.

    Nothing is mounted on the host's own /home. Google's services read /home/tpu-runtime, and its
    guest agent would write accounts and SSH keys, under uids of its own, into the site's homes.
    """
    volumes: list[Disk | Share] = [*settings.disks, *settings.shares]
    homes = (volume.path for volume in volumes if is_within(volume.path, "/home"))
    return f"{LIB_DIR}{path}" if any(is_within(path, home) for home in homes) else path


def _mount_without_client(share: Share, place: str) -> bool:
    """Mounts an NFS share with the kernel alone, and returns whether that worked.

    Like mount.nfs, it resolves the server and tries each version. Raises BootError if the client
    would fail too.
    """
    if needs_client(share.fs_type, share.options):
        return False
    options = [word for word in share.options.split(",") if word]
    kept = [
        w for w in options if not (_VERSION_OPTION.fullmatch(w) or _MOUNT_NFS_OPTION.fullmatch(w))
    ]
    kept.append(f"addr={_server_address(share.source)}")
    failures = []
    for version in _nfs_versions(share.fs_type, options):
        # A mount without locks is undone. It only shows, before apt runs, if the server refuses.
        is_trial = not _keeps_locks(version, options)
        try:
            _mount_nfs(share.source, place, version, ["nolock", *kept] if is_trial else kept)
        except TransientError as error:
            raise BootError(f"{share.source} does not answer: check the firewall") from error
        except BootError as error:
            log.info("the kernel did not mount %s as NFS %s: %s", share.source, version, error)
            failures.append(error)
            continue
        if is_trial:
            run("umount", "--", place)
        return not is_trial
    if refusals := [error for error in failures if _REFUSED.search(str(error))]:
        raise refusals[-1]
    return False


def _install_nfs_client(share: Share) -> None:
    try:
        system.install_package("nfs-common")
    except BootError as error:
        fix = "give hosts a route to Ubuntu's mirrors, for the NFS client"
        words = share.options.split(",")
        if not any(word == "nolock" or _CLIENT_OPTION.fullmatch(word) for word in words):
            fix += ", which NFS 3 needs for its locks; or serve NFS 4; or add nolock to"
            fix += " mount_options if no job locks a file there"
        raise BootError(f"{fix}: {error}") from error


def _keeps_locks(version: str, options: list[str]) -> bool:
    """Returns whether the kernel alone gives this version the locks that the admin expects."""
    return version.startswith("4") or "nolock" in options


def _nfs_versions(fs_type: str, options: list[str]) -> list[str]:
    """Returns the NFS versions to try in turn. A plain 4 stands for any of its minor versions."""
    asked = [found[1] for found in map(_VERSION_OPTION.fullmatch, options) if found]
    wanted = asked[-1] if asked else "4" if fs_type == "nfs4" else ""
    return [version for version in _NFS_VERSIONS if version.startswith(wanted)] or [wanted]


def _server_address(source: str) -> str:
    server = source.partition(":/")[0].strip("[]")
    try:
        return str(socket.getaddrinfo(server, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise BootError(f"cannot resolve {server}: {error}") from error


def _mount_nfs(source: str, place: str, version: str, options: list[str]) -> None:
    words = ",".join([f"vers={version}", *options])
    run(*_PLAIN_MOUNT, "-t", "nfs", "-o", words, "--", source, place, timeout=_NFS_TIMEOUT)
    log.info("the kernel mounted %s on %s with %s", source, place, words)


def _mount_share(share: Share, place: str, from_image: Callable[[str], bytes]) -> None:
    if not shutil.which(f"mount.{share.fs_type}"):
        if share.fs_type in NFS_TYPES and _mount_without_client(share, place):
            return
        _add_client(share, from_image)
    options = _with_cache_limit(share.options) if share.fs_type == "gcsfuse" else share.options
    _mount_storage(share.source, place, share.fs_type, options)


def _with_cache_limit(options: str) -> str:
    """Returns a bucket's options with a limit on its metadata cache, unless they have one."""
    names = {word.partition("=")[0].replace("-", "_") for word in options.split(",")}
    return options if names & _CACHE_LIMIT_OPTIONS else f"{options},{_BUCKET_CACHE_LIMIT}"


def _add_client(share: Share, from_image: Callable[[str], bytes]) -> None:
    if share.fs_type in NFS_TYPES:
        _install_nfs_client(share)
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
        _mount_storage(device, disk.path, "auto", options)
    elif disk.format:
        log.info("formatting %s as %s", device, disk.fs_type)
        run("mkfs", "-t", disk.fs_type, device, timeout=900)
        _mount_storage(device, disk.path, disk.fs_type, "")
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


def _mount_storage(source: str, path: str, fs_type: str, options: str) -> None:
    # mount.nfs keeps trying for two minutes, and then names the cause.
    run("mount", "-t", fs_type, "-o", options or "defaults", "--", source, path, timeout=240)
    log.info("mounted %s on %s", source, path)
