"""When things happened, by slurmctld's log and the emulator's. Neither costs Slurm a call."""

import re
from datetime import datetime

from slurm_tpu.sandbox.cluster import Cluster
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.slurm import hostlist

LOG_SETTINGS = """\
SlurmctldLogFile=/var/spool/slurmctld/log
DebugFlags=Power
"""

_LINE = re.compile(r"\[(?P<at>[-\d]+T[:.\d]+)\] (?P<text>.*)")
_WAKING = re.compile(r"power_save: (?:pid \d+ )?waking nodes |power action __resumeprog__ on ")
_UPDATED = re.compile(r"_slurm_rpc_update_node complete for (\S+)")
_REGISTERED = re.compile(r"Node (\S+) now responding")
_ALLOCATED = re.compile(r"sched(?:: Allocate|/backfill: _start_job: Started) JobId=(\d+)")


def log_updates(cluster: Cluster) -> None:
    """Makes slurmctld log each update. At its start, this level would log all switch pairs."""
    cluster.run("scontrol", "setdebug", "debug2")


class SlurmLog:
    """What slurmctld had logged, to the millisecond, by the last `catch_up`."""

    def __init__(self, cluster: Cluster) -> None:
        self._path = cluster.spool / "slurmctld/log"
        self._offset = 0
        self.resume_calls: list[float] = []
        self.updated: dict[str, float] = {}  # each node's last `scontrol update`
        self.last_job_update = 0.0
        self.registered: dict[str, float] = {}
        self.allocated: dict[str, float] = {}  # by job

    def catch_up(self) -> "SlurmLog":
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, end, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + end)
        for line in _LINE.finditer(whole_lines.decode(errors="replace")):
            self._note(datetime.fromisoformat(line["at"]).timestamp(), line["text"])
        return self

    def _note(self, at: float, text: str) -> None:
        if _WAKING.search(text):
            self.resume_calls.append(at)
        elif found := _UPDATED.search(text):
            self.updated.update(dict.fromkeys(hostlist.expand(found[1]), at))
        elif "_slurm_rpc_update_job" in text:
            self.last_job_update = at
        elif found := _REGISTERED.search(text):
            self.registered[found[1]] = at
        elif found := _ALLOCATED.search(text):
            self.allocated[found[1]] = at


def entered(cloud: Control, state: str, since: float = 0) -> dict[str, float]:
    """Returns when each TPU last came into that state."""
    return {each["name"]: each["at"] for each in cloud.transitions(since) if each["state"] == state}


def called(cloud: Control, method: str, since: float = 0) -> list[float]:
    return [call["at"] for call in cloud.calls(since) if call["method"] == method]
