"""Waiting until a service, or slurmd, is ready."""

from __future__ import annotations

import socket
import time
from http.client import HTTPException
from pathlib import Path
from typing import Callable

from slurm_tpu.worker import docker
from slurm_tpu.worker.metadata import direct
from slurm_tpu.worker.settings import Probe
from slurm_tpu.worker.system import BootError, run

POLL = 0.5
PROBE_TIMEOUT = 10
SERVICE_RESTARTS = 10  # with Docker's back-off, about two minutes of failing at once
SLURMD_RESTARTS = 2
SLURMD_TIMEOUT = 300
SLURMD_SETTLE = 2  # a slurmd that dislikes its configuration exits well within this
NO_CONFIGURATION = (
    "the controller gave no configuration: check the munge key, slurm.controller, the firewall "
    "and the image's Slurm version"
)


def await_service(name: str, probe: Probe) -> None:
    _await(name, lambda _: passes(name, probe), probe.timeout, SERVICE_RESTARTS)


def await_slurmd(name: str) -> None:
    """Until slurmd has its configuration, which proves the route and the key, and stays up."""

    def settled(state: docker.State) -> bool:
        # slurmd makes this link once it has fetched the files. The entrypoint removes an old one.
        if not Path(f"/proc/{state.pid}/root/run/slurm/conf").is_symlink():
            return False
        time.sleep(SLURMD_SETTLE)
        return docker.state(name) == state

    try:
        _await(name, settled, SLURMD_TIMEOUT, SLURMD_RESTARTS)
    except BootError as error:
        if "failed to load configs" in str(error):
            raise BootError(f"{NO_CONFIGURATION}. {error}") from error
        raise


def passes(name: str, probe: Probe) -> bool:
    try:
        if probe.http:
            direct.open(probe.http, timeout=PROBE_TIMEOUT).close()
        elif probe.tcp:
            socket.create_connection(("localhost", probe.tcp), PROBE_TIMEOUT).close()
        else:
            run("docker", "exec", name, *probe.command, timeout=PROBE_TIMEOUT)
    except (OSError, HTTPException, BootError):
        return False
    return True


def _await(name: str, ready: Callable[[docker.State], bool], timeout: int, restarts: int) -> None:
    deadline = time.monotonic() + timeout
    while True:
        state = docker.state(name)
        if state.running and ready(state):
            return
        if state.exited or state.restarts > restarts:
            raise BootError(f"{name} exited: {docker.last_output(name)}")
        if time.monotonic() > deadline:
            raise BootError(f"{name} was not ready after {timeout} s: {docker.last_output(name)}")
        time.sleep(POLL)
