"""This host's chips: whether all are there, and what each is doing.

No device is ever opened, as that would make a job's own open fail. A chip about which libtpu gives
no clear answer is unknown, and never idle.
"""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from math import ceil
from pathlib import Path
from typing import Mapping

from slurm_tpu.worker import libtpu, sharing
from slurm_tpu.worker.libtpu import Metrics
from slurm_tpu.worker.questions import Sample
from slurm_tpu.worker.system import TransientError, retry

DEV, PROC = Path("/dev"), Path("/proc")

# A job in its own image reaches a device below that image's root.
_DEVICE = re.compile(r"/dev/((?:accel|vfio/)[0-9]+)$")
_PORT_FLAG = re.compile(rb"--runtime_metric_service_port=([0-9]{1,5})\b")
_PORT_LIST = re.compile(rb"(?:^|\0)TPU_RUNTIME_METRICS_PORTS=([0-9]{1,5})\b")
_JOB = re.compile(rb"(?:^|\0)SLURM_JOB_ID=([0-9]{1,10})\0")
_KERNEL_THREAD = 0x00200000  # among the flags in /proc/PID/stat


def device_files() -> list[str]:
    """Returns the chips' device files, by their names in /dev. TPU7x has two for each chip."""
    paths = (path for name in ("accel", "vfio/") for path in glob.glob(f"{DEV}/{name}[0-9]*"))
    return sorted(os.path.relpath(path, DEV) for path in paths)


def await_all(chips: int) -> None:
    """Waits for a driver that may still be loading. Raises BootError if a chip stays missing."""

    def check() -> None:
        found = device_files()
        if chips and not _files_per_chip(len(found), chips):
            listed = ", ".join(found) or "none"
            raise TransientError(
                f"a chip is missing: it should have {chips}, and /dev has {listed}"
            )

    retry(check)


class Sampler:
    """Takes samples. It remembers what makes the next one cheap on a host with 200 CPUs."""

    def __init__(self, chips: int) -> None:
        """`chips` is 0 for a type that we do not know, whose device files are then counted."""
        self._chips = chips
        self._kernel_threads: set[str] = set()
        self._links: dict[str, list[str]] = {}  # by pid, the descriptors that last held devices

    def sample(self) -> Sample:
        files = device_files()
        chips = self._chips or len(files) or 1
        try:
            holders = self._holders(len(files))
        except OSError:  # a process that cannot be looked into may hold any chip
            return Sample(unknown=chips)
        if not (per_chip := _files_per_chip(len(files), chips)):
            return Sample(unknown=chips)
        by_port: dict[int, set[str]] = defaultdict(set)
        for pid, devices in holders.items():
            by_port[_port_in(_environment(pid))] |= devices
        if by_port:
            asked = [(len(by_port[port]), libtpu.read(port)) for port in sorted(by_port)]
            return judge(chips, per_chip, len(set().union(*by_port.values())), asked)
        # A runtime that answers has chips, even if it holds them in a way that we do not know.
        metrics = libtpu.read(libtpu.DEFAULT_PORT)
        return judge(chips, per_chip, len(files) if metrics else 0, [(len(files), metrics)])

    def sample_jobs(self, claims: Mapping[int, int]) -> dict[int, Sample]:
        """Returns a sample of one chip for each job that shares the host. `claims` has their chips.

        It goes by whose processes hold a device, as a job can take another chip than its own.
        """
        files, unknown = device_files(), dict.fromkeys(claims, Sample(unknown=1))
        try:
            holders = self._holders(len(files))
        except OSError:
            return unknown
        if not (per_chip := _files_per_chip(len(files), self._chips)):
            return unknown
        by_job: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for pid, devices in holders.items():
            job, environment = _job_of(pid)
            by_job[job][_port_in(environment)] |= devices
        return {
            job: _sample_job(by_job.get(job, {}), chip, per_chip, has_stranger=0 in by_job)
            for job, chip in claims.items()
        }

    def _holders(self, files: int) -> dict[str, set[str]]:
        """Returns the devices of each process that has any. While all stay held, none is sought."""
        held = {pid: _devices_of(pid, links) for pid, links in self._links.items()}
        if len({device for devices in held.values() for device in devices.values()}) < files:
            held = {pid: _devices_of(pid) for pid in self._processes()}
        self._links = {pid: list(devices) for pid, devices in held.items() if devices}
        return {pid: set(held[pid].values()) for pid in self._links}

    def _processes(self) -> set[str]:
        """Returns the pids of all but the kernel's threads, of which there may be thousands."""
        pids = {name for name in os.listdir(PROC) if name.isdecimal()}
        known = self._kernel_threads & pids
        self._kernel_threads = known.union(filter(_is_kernel_thread, pids - known))
        return pids - self._kernel_threads


def judge(chips: int, per_chip: int, held: int, asked: list[tuple[int, Metrics | None]]) -> Sample:
    """Returns the chips' states, given how many device files are `held` and what each port says.

    `asked` has the device files behind each port. An answer may cover all processes of the host, or
    only one of several that share a port. So it counts for as many chips as it has values.
    """
    opened = min(chips, ceil(held / per_chip))
    answers = [(files, metrics) for files, metrics in asked if metrics]
    whole = [metrics for _, metrics in answers if len(metrics.duty_cycles) == held]
    own = [metrics for files, metrics in answers if len(metrics.duty_cycles) <= files]
    percents = [each for metrics in whole[:1] or own for each in _per_chip(metrics, per_chip)]
    duties = sorted((min(percent / 100, 1) for percent in percents), reverse=True)[:opened]
    memory = (each for _, metrics in answers for each in zip(metrics.hbm_used, metrics.hbm_total))
    used, total = max(memory, default=(0, 0))
    return Sample(
        unopened=chips - opened,
        idle=duties.count(0),
        busy=len(duties) - duties.count(0),
        unknown=opened - len(duties),
        duty=sum(duties),
        hbm_used=int(used),
        hbm_total=int(total),
        errors=[error for _, metrics in answers for error in metrics.errors],
    )


def _sample_job(
    by_port: Mapping[int, set[str]], chip: int, per_chip: int, has_stranger: bool
) -> Sample:
    """Returns the state of one job's chip. A holder whose job we cannot tell may be this job's."""
    if by_port:
        asked = [(len(by_port[port]), libtpu.read(port, own_only=True)) for port in sorted(by_port)]
        # If it has taken several chips, the busiest counts, and any that is unknown comes next.
        samples = (judge(1, per_chip, files, [(files, metrics)]) for files, metrics in asked)
        return max(samples, key=lambda sample: (sample.duty, sample.unknown))
    if metrics := libtpu.read(sharing.metrics_port(chip), own_only=True):
        return judge(1, per_chip, per_chip, [(per_chip, metrics)])
    return Sample(unknown=1) if has_stranger else Sample(unopened=1)


def _per_chip(metrics: Metrics, per_chip: int) -> list[float]:
    """Returns each chip's duty cycle, which on TPU7x is the mean of its two devices'."""
    values = metrics.duty_cycles
    starts = range(0, len(values) - per_chip + 1, per_chip)
    return [sum(values[start : start + per_chip]) / per_chip for start in starts]


def _files_per_chip(files: int, chips: int) -> int:
    """Returns how many device files each chip has, or 0 if some are missing."""
    return 0 if files % chips else files // chips


def _devices_of(pid: str, descriptors: list[str] | None = None) -> dict[str, str]:
    """Returns the devices that a process holds by those descriptors, or by any, by descriptor."""
    try:
        folder = os.open(f"{PROC}/{pid}/fd", os.O_RDONLY)
        try:
            found = ((n, _device_at(folder, n)) for n in descriptors or os.listdir(folder))
            return {number: device for number, device in found if device}
        finally:
            os.close(folder)
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return {}


def _device_at(folder: int, descriptor: str) -> str:
    try:
        device = _DEVICE.search(os.readlink(descriptor, dir_fd=folder))
    except FileNotFoundError:  # it has just been closed
        return ""
    return device[1] if device else ""


def _status(pid: str) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the name, or none if it has ended."""
    try:
        return Path(PROC, pid, "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _is_kernel_thread(pid: str) -> bool:
    fields = _status(pid)
    return bool(fields and int(fields[6]) & _KERNEL_THREAD)


def _environment(pid: str) -> bytes:
    try:
        return Path(PROC, pid, "environ").read_bytes()
    except OSError:
        return b""


def _job_of(pid: str) -> tuple[int, bytes]:
    """Returns a process's job, or 0, with the environment that names it.

    That may be an ancestor's, as a process that sets its title overwrites its own.
    """
    while int(pid) > 1:
        if found := _JOB.search(environment := _environment(pid)):
            return int(found[1]), environment
        pid = (_status(pid) or [b"", b"0"])[1].decode()
    return 0, b""


def _port_in(environment: bytes) -> int:
    """Returns the port on which a process with that environment serves libtpu's metrics."""
    found = _PORT_FLAG.search(environment) or _PORT_LIST.search(environment)
    return min(int(found[1]), 65_535) if found else libtpu.DEFAULT_PORT
