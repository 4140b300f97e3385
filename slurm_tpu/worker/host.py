"""Which host of the slice this is, and what it has."""

from __future__ import annotations

import glob
import logging
import re
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_tpu.worker import metadata
from slurm_tpu.worker.settings import Tpu
from slurm_tpu.worker.system import BootError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ThisHost:
    worker: int
    peers: dict[str, str]  # Slurm name -> address or "", for the whole slice in worker order
    devices: list[str]
    cgroup_v2: bool
    tpu_env: dict[str, str] = field(default_factory=dict)  # Google's; read on Compute Engine only
    endpoints: str = ""  # Google's list of the slice's hosts

    @property
    def name(self) -> str:
        return list(self.peers)[self.worker]

    @property
    def slice_hostlist(self) -> str:
        """The slice, as Slurm writes it."""
        first, *others = self.peers
        if not others:
            return first
        prefix, _, low = first.rpartition("-")
        return f"{prefix}-[{low}-{int(low) + len(others)}]"


def worker_number() -> int | None:
    if number := metadata.optional_attribute("agent-worker-number"):
        return int(number)
    env = _tpu_env()
    found = re.match(r"\d+", env.get("WORKER_ID") or env.get("TPU_WORKER_ID", ""))
    return int(found[0]) if found else None


def with_name(tpu: Tpu) -> Tpu:
    """The TPU with its name. A lone VM has that name, and a group adds a suffix to it."""
    if tpu.name:
        return tpu
    own = metadata.get("name").strip()
    return replace(tpu, name=own if tpu.hosts == 1 else own.rpartition("-")[0])


def discover(tpu: Tpu, worker: int | None) -> ThisHost:
    if worker is None and tpu.hosts > 1:
        raise BootError("neither agent-worker-number nor tpu-env says which worker this host is")
    endpoints = metadata.optional_attribute("worker-network-endpoints")
    return ThisHost(
        worker=worker or 0,
        peers=slice_peers(tpu, endpoints),
        devices=sorted(
            path
            for path in glob.glob("/dev/accel*") + glob.glob("/dev/vfio/*")
            if Path(path).is_char_device()
        ),
        cgroup_v2=Path("/sys/fs/cgroup/cgroup.controllers").exists(),
        tpu_env=_tpu_env() if tpu.api == "compute" else {},
        endpoints=endpoints,
    )


def slice_peers(tpu: Tpu, endpoints: str) -> dict[str, str]:
    """Each host's address by Slurm name, from a comma list of `name:id:address` or host names."""
    places = [entry.strip().rpartition(":")[2] for entry in endpoints.split(",") if entry]
    if places and len(places) != tpu.hosts:
        raise BootError(
            f"this TPU has {len(places)} hosts, not {tpu.hosts}: set the nodeset's hosts_per_slice"
        )
    prefix, _, first = tpu.name.rpartition("-")
    addresses = [_address(place) for place in places] or [""] * tpu.hosts
    return {f"{prefix}-{int(first) + n}": address for n, address in enumerate(addresses)}


def _tpu_env() -> dict[str, str]:
    """The `KEY: 'value'` lines that Google gives each host."""
    lines = (line.partition(":") for line in metadata.optional_attribute("tpu-env").splitlines())
    return {key.strip(): value.strip().strip("'\"") for key, _, value in lines}


def _address(place: str) -> str:
    try:
        return socket.gethostbyname(place)
    except OSError as error:
        log.warning("cannot resolve the slice's host %s: %s", place, error)
        return ""
