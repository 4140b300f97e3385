"""The host's processes, read from /proc, because Docker may not answer when they matter most."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from slurm_tpu.worker import containers


@dataclass(frozen=True)
class Process:
    name: str
    parent: int
    caught: int  # a bit for each signal that it has a handler for
    uid: int = 0

    @property
    def is_slurmstepd(self) -> bool:
        return self.uid == 0 and self.name.startswith("slurmstepd")


def read_table() -> dict[int, Process]:
    """Returns the processes that have not ended, by pid."""
    table = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just exited
            lines = (path / "status").read_bytes().decode(errors="replace").split("\n")
            status = {key: value.strip() for key, _, value in (x.partition(":") for x in lines)}
            if status["State"].startswith("Z") and status["Threads"] == "1":
                continue
            caught, uid = int(status["SigCgt"], 16), int(status["Uid"].split()[0])
            table[int(path.name)] = Process(status["Name"], int(status["PPid"]), caught, uid)
    return table


def ancestors(table: dict[int, Process], pid: int) -> Iterator[int]:
    while (pid := table[pid].parent) in table:
        yield pid


def is_in_container(private: Path, pid: int) -> bool:
    """Returns whether the process is in the slurmd container, which alone mounts `private`."""
    try:
        return private.samefile(f"/proc/{pid}/root{containers.PRIVATE}")
    except OSError:
        return False
