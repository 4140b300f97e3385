"""Mounting NFS with the kernel alone, for hosts that have no client and no route to fetch one.

The client's mount.nfs resolves the server and finds a version that it speaks, so we do both.
"""

from __future__ import annotations

import logging
import re
import socket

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


def mount_without_client(share: Share, place: str) -> bool:
    """Whether the kernel mounted it. Raises BootError where the client would fail too."""
    options = [word for word in share.options.split(",") if word]
    if any(map(CLIENT_OPTION.fullmatch, options)):
        return False
    kept = [w for w in options if not (_VERSION_OPTION.fullmatch(w) or _HELPER_OPTION.fullmatch(w))]
    kept.append(f"addr={_server_address(share.source)}")
    failures = []
    for version in _versions(share.fs_type, options):
        try:
            _mount(share.source, place, version, kept)
            return True
        except TransientError as error:
            raise BootError(f"{share.source} does not answer: check the firewall") from error
        except BootError as error:
            log.info("the kernel did not mount %s as NFS %s: %s", share.source, version, error)
            failures.append(error)
    if refusals := [error for error in failures if _REFUSED.search(str(error))]:
        raise refusals[-1]
    return False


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
    """Mount as one NFS version. Before 4, locks are local, as shared ones need rpc.statd."""
    shared_locks = version.startswith("4")
    words = [f"vers={version}", *(() if shared_locks else ("nolock",)), *options]
    run("mount", "-t", "nfs", "-o", ",".join(words), "--", source, place, timeout=TIMEOUT)
    log.info("mounted %s on %s as NFS %s, with no client", source, place, version)
    if not shared_locks:
        log.warning("locks on %s hold on this host only: the option `lock` shares them", place)
