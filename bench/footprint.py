"""What our processes and slurmctld use, by the kernel's account."""

import os
import re
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from bench.table import Sample
from slurm_tpu.errors import Error
from slurm_tpu.sandbox.cluster import Cluster

_EVERY = 0.2
_RECONCILER = re.compile(rb"\0reconcile\0--watch\0")
_PROGRAM = re.compile(rb"slurm-tpu-resume|usual_way\.py")


class Footprint:
    """Watches for the length of a `with` block. The kernel keeps the peak of memory itself."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._peaks: Sample = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "Footprint":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def peaks(self) -> Sample:
        """Returns the highest value of each figure in any one process."""
        return dict(self._peaks)

    def _watch(self) -> None:
        while not self._done.wait(_EVERY):
            self._look()
        self._look()

    def _look(self) -> None:
        for process in resume_processes(self._cluster):
            with suppress(OSError):  # it has just ended
                for key, value in _usage(process).items():
                    self._peaks[key] = max(value, self._peaks.get(key, 0))


def resume_processes(cluster: Cluster) -> list[Path]:
    """Returns the folders of the resume processes, in the cluster's own /proc."""
    return _processes(cluster, _PROGRAM)


def of_reconciler(cluster: Cluster) -> Sample:
    """Returns what the processes of `reconcile --watch` have used so far, added up."""
    totals: Counter[str] = Counter()
    for process in _processes(cluster, _RECONCILER):
        with suppress(OSError):  # it has just ended
            totals.update(_usage(process))
    if not totals:
        raise Error("the reconciler has ended")
    return dict(totals)


def slurmctld_seconds(cluster: Cluster) -> float:
    """Returns the processor time that slurmctld itself has used so far."""
    pid = (cluster.spool / "slurmctld/pid").read_text().strip()
    return _usage(_proc(cluster) / pid)["cpu_seconds"]


def _proc(cluster: Cluster) -> Path:
    return Path(f"/proc/{cluster.controller.pid}/root/proc")


def _processes(cluster: Cluster, command: re.Pattern[bytes]) -> list[Path]:
    found = []
    for process in _proc(cluster).iterdir():
        with suppress(OSError):  # it has just ended, or is no process
            if command.search((process / "cmdline").read_bytes()):
                found.append(process)
    return found


def _usage(process: Path) -> Sample:
    peak = re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())
    limit = re.search(r"Max open files\s+\d+\s+(\d+)", (process / "limits").read_text())
    if not peak or not limit:
        return {}
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:15]
    user, system, *children = (int(each) / os.sysconf("SC_CLK_TCK") for each in ticks)
    return {
        "megabytes": int(peak[1]) * 1024 / 1e6,
        "open_files": len(os.listdir(process / "fd")),
        "open_files_limit": int(limit[1]),
        "cpu_seconds": user + system,
        "commands_cpu_seconds": sum(children),
    }


def shared_megabytes(processes: list[Path]) -> float:
    """Returns the memory of these processes, with each page divided among those that share it."""
    kilobytes = 0
    for process in processes:
        with suppress(OSError):  # it has just ended
            found = re.search(
                r"^Pss:\s+(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE
            )
            kilobytes += int(found[1]) if found else 0
    return kilobytes * 1024 / 1e6
