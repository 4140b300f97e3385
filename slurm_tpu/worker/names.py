"""Where the controllers are. A site's own DNS may be alone in knowing their names."""

from __future__ import annotations

import ipaddress
import logging
import socket
from typing import Dict, List, Tuple

from slurm_tpu.worker.settings import Slurm

log = logging.getLogger(__name__)

# The hosts and ports that each setting gives slurmd. It needs one of each setting's to answer.
Routes = Dict[str, List[Tuple[str, int]]]


def missing_controllers(slurm: Slurm) -> dict[str, str]:
    """An address for each name that this host cannot resolve.

    `slurm.controller` comes first, as it says how workers reach them. A backup that nobody can
    resolve gets the primary's address, as Slurm stalls on a name that has none.
    """
    missing = [name for name in slurm.names if not resolve(name)]
    if not missing:
        return {}
    addresses = (resolve(host) for host, _ in map(_split, slurm.controllers))
    configured = dict(zip(slurm.names, addresses))
    known = {name: configured.get(name) or there for name, there in slurm.names.items()}
    primary = next(filter(None, known.values()), "")
    found = {name: known[name] or primary for name in missing if primary}
    for name, address in found.items():
        log.info("%s does not resolve here, so containers will know it as %s", name, address)
    return found


def routes(slurm: Slurm, added: dict[str, str]) -> Routes:
    """The hosts and ports to try, by setting. `added` is what missing_controllers gave."""
    written = {
        "slurm.controller": [_split(controller) for controller in slurm.controllers],
        "SlurmctldHost": [(name, slurm.port) for name in slurm.names],
    }
    return {
        setting: [(added.get(host, host), port) for host, port in places]
        for setting, places in written.items()
        if places
    }


def resolve(name: str) -> str:
    """An address at which another machine could reach it, or "". IPv4 is Slurm's default."""
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    addresses = (ipaddress.ip_address(str(answer[4][0]).partition("%")[0]) for answer in answers)
    usable = [each for each in addresses if not (each.is_loopback or each.is_link_local)]
    return str(min(usable, key=lambda each: (each.version, each))) if usable else ""


def _split(controller: str) -> tuple[str, int]:
    """Split HOST:PORT or [HOST]:PORT."""
    host, _, port = controller.rpartition(":")
    return host.strip("[]"), int(port)
