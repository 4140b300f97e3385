"""Waiting until a service, or slurmd, is ready."""

from __future__ import annotations

import socket
import time
from http.client import HTTPException
from typing import Callable

from slurm_tpu.worker import docker
from slurm_tpu.worker.metadata import direct
from slurm_tpu.worker.names import Routes
from slurm_tpu.worker.registration import Registration, last_errors, with_advice
from slurm_tpu.worker.settings import Probe
from slurm_tpu.worker.system import BootError, run

POLL = 0.5
PROBE_TIMEOUT = 10
SERVICE_RESTARTS = 10  # with Docker's back-off, about two minutes of failing at once
SLURMD_RESTARTS = 2
SLURMD_TIMEOUT = 300


def await_service(name: str, probe: Probe) -> None:
    _await(name, lambda: passes(name, probe), probe.timeout, SERVICE_RESTARTS, docker.last_output)


def await_slurmd(name: str, auth: str = "munge", routes: Routes | None = None) -> None:
    """Wait until slurmd has registered with the controller."""
    registration = Registration(name, routes or {})
    try:
        _await(name, registration.is_done, SLURMD_TIMEOUT, SLURMD_RESTARTS, last_errors)
    except BootError as error:
        raise BootError(with_advice(str(error), auth)) from error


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


def _await(
    name: str, ready: Callable[[], bool], timeout: int, restarts: int, said: Callable[[str], str]
) -> None:
    deadline = time.monotonic() + timeout
    while True:
        state = docker.state(name)
        if state.running and ready():
            return
        if state.exited or state.restarts > restarts:
            raise BootError(f"{name} exited: {said(name)}")
        if time.monotonic() > deadline:
            raise BootError(f"{name} was not ready after {timeout} s: {said(name)}")
        time.sleep(POLL)
