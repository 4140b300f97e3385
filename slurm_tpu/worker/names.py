"""Addresses for the controllers' names, which a site's own DNS may be alone in knowing."""

from __future__ import annotations

import ipaddress
import logging
import socket

from slurm_tpu.worker.settings import Slurm

log = logging.getLogger(__name__)


def missing_controllers(slurm: Slurm) -> dict[str, str]:
    """An address for each name that this host cannot resolve.

    `slurm.controller` comes first, as it says how workers reach them. A backup that nobody can
    resolve gets the primary's address, as Slurm stalls on a name that has none.
    """
    missing = [name for name in slurm.names if not resolve(name)]
    if not missing:
        return {}
    configured = dict(zip(slurm.names, map(_address_of, slurm.controllers)))
    known = {name: configured.get(name) or there for name, there in slurm.names.items()}
    primary = next(filter(None, known.values()), "")
    found = {name: known[name] or primary for name in missing if primary}
    for name, address in found.items():
        log.info("%s does not resolve here, so containers will know it as %s", name, address)
    return found


def resolve(name: str) -> str:
    """An address at which another machine could reach it, or "". IPv4 is Slurm's default."""
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    addresses = (ipaddress.ip_address(str(answer[4][0]).partition("%")[0]) for answer in answers)
    usable = [each for each in addresses if not (each.is_loopback or each.is_link_local)]
    return str(min(usable, key=lambda each: (each.version, each))) if usable else ""


def _address_of(controller: str) -> str:
    """Of HOST:PORT or [HOST]:PORT."""
    return resolve(controller.rpartition(":")[0].strip("[]"))
