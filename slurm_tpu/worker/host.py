"""Which host of the slice this is, and what it has."""

from __future__ import annotations

import glob
import socket
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.worker.settings import Tpu
from slurm_tpu.worker.system import BootError


@dataclass(frozen=True)
class Host:
    worker: int
    peers: dict[str, str]  # Slurm name -> address, for the whole slice in worker order
    devices: list[str]
    cgroup_v2: bool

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


def discover(tpu: Tpu, worker: int, endpoints: str) -> Host:
    return Host(
        worker=worker,
        peers=slice_peers(tpu, endpoints),
        devices=sorted(
            path
            for path in glob.glob("/dev/accel*") + glob.glob("/dev/vfio/*")
            if Path(path).is_char_device()
        ),
        cgroup_v2=Path("/sys/fs/cgroup/cgroup.controllers").exists(),
    )


def slice_peers(tpu: Tpu, endpoints: str) -> dict[str, str]:
    """`endpoints` is a comma list of `name:id:address`, or of bare host names."""
    places = [entry.strip().rpartition(":")[2] for entry in endpoints.split(",")]
    if len(places) != tpu.hosts:
        raise BootError(
            f"this TPU has {len(places)} hosts, not {tpu.hosts}: set the nodeset's hosts_per_slice"
        )
    prefix, _, first = tpu.name.rpartition("-")
    return {f"{prefix}-{int(first) + n}": _address(place) for n, place in enumerate(places)}


def _address(place: str) -> str:
    try:
        return socket.gethostbyname(place)
    except OSError as error:
        raise BootError(f"cannot resolve the slice's host {place}: {error}") from error
