"""Mounting NFS with the kernel alone, for hosts that have no client and no route to fetch one.

The client's mount.nfs resolves the server and finds a version that it speaks, so we do both.
Version 3 shares its locks only through the client's rpc.statd, so it needs the client or `nolock`.
"""

from __future__ import annotations

import logging
import re
import socket

from slurm_tpu.worker import packages
from slurm_tpu.worker.settings import Share
from slurm_tpu.worker.system import BootError, TransientError, run

log = logging.getLogger(__name__)

TYPES = ("nfs", "nfs4")
TIMEOUT = 60
_VERSIONS = ("4.2", "4.1", "4.0", "3")
_VERSION_OPTION = re.compile(r"(?:vers=|nfsvers=|v)([0-9.]+)")
# These need the client's daemons.
CLIENT_OPTION = re.compile(r"lock|sec=.*krb5.*|xprtsec=m?tls")
# These are for mount.nfs itself.
_HELPER_OPTION = re.compile(r"bg|fg|retry=.*")
_REFUSED = re.compile("denied|No such file|does not exist", re.IGNORECASE)


def needs_client(fs_type: str, options: str) -> bool:
    """Returns whether the options alone show that the kernel cannot make this mount."""
    words = options.split(",")
    only_local_locks = not any(_keeps_locks(each, words) for each in _versions(fs_type, words))
    return only_local_locks or any(map(CLIENT_OPTION.fullmatch, words))


def mount_without_client(share: Share, place: str) -> bool:
    """Returns whether the kernel mounted the share. Raises where the client would fail too."""
    if needs_client(share.fs_type, share.options):
        return False
    options = [word for word in share.options.split(",") if word]
    kept = [w for w in options if not (_VERSION_OPTION.fullmatch(w) or _HELPER_OPTION.fullmatch(w))]
    kept.append(f"addr={_server_address(share.source)}")
    failures = []
    for version in _versions(share.fs_type, options):
        # A mount that would lose its locks is only a trial, which finds a refusal before apt runs.
        is_trial = not _keeps_locks(version, options)
        try:
            _mount(share.source, place, version, ["nolock", *kept] if is_trial else kept)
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


def install_client(share: Share) -> None:
    try:
        packages.install("nfs-common")
    except BootError as error:
        fix = "give hosts a route to Ubuntu's mirrors, for the NFS client"
        words = share.options.split(",")
        if not any(word == "nolock" or CLIENT_OPTION.fullmatch(word) for word in words):
            fix += ", which NFS 3 needs for its locks; or serve NFS 4; or add nolock to"
            fix += " mount_options if no job locks a file there"
        raise BootError(f"{fix}: {error}") from error


def _keeps_locks(version: str, options: list[str]) -> bool:
    """Returns whether the kernel alone gives this version the locks that the admin expects."""
    return version.startswith("4") or "nolock" in options


def _versions(fs_type: str, options: list[str]) -> list[str]:
    """The NFS versions to try in turn. A plain 4 stands for any of its minor versions."""
    asked = [found[1] for found in map(_VERSION_OPTION.fullmatch, options) if found]
    wanted = asked[-1] if asked else "4" if fs_type == "nfs4" else ""
    return [version for version in _VERSIONS if version.startswith(wanted)] or [wanted]


def _server_address(source: str) -> str:
    server = source.partition(":/")[0].strip("[]")
    try:
        return str(socket.getaddrinfo(server, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise BootError(f"cannot resolve {server}: {error}") from error


def _mount(source: str, place: str, version: str, options: list[str]) -> None:
    words = ",".join([f"vers={version}", *options])
    run("mount", "-t", "nfs", "-o", words, "--", source, place, timeout=TIMEOUT)
    log.info("the kernel mounted %s on %s with %s", source, place, words)
