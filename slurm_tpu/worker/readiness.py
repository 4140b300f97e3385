"""Waiting until a service, or slurmd, is ready."""

from __future__ import annotations

import re
import socket
import time
from http.client import HTTPException
from typing import Callable

from slurm_tpu.worker import docker
from slurm_tpu.worker.metadata import direct
from slurm_tpu.worker.names import Routes
from slurm_tpu.worker.settings import Probe
from slurm_tpu.worker.system import BootError, last_lines, run

# MERGED: Whether slurmd has registered, and what its log says if it cannot.
# MERGED: A slurmd that lacks a file, a key or a route may stay up and try for ever.

ASK_TIMEOUT = 10
LOG_LINES = 1000
ATTEMPTS = 2  # the first may have met a restart of slurmctld
CONNECT_TIMEOUT = 3
ROUTE_CHECK = 20  # seconds; where packets are dropped, slurmd may take minutes to complain
QUIET = 30  # seconds, in which an attempt that fails has been logged

# slurmd makes /run/slurm/conf once it has fetched its files, and scontrol would wait for them.
_ASK = """
export SLURM_CONF=/run/slurm/conf/slurm.conf
test -e $SLURM_CONF
read -r PATH </run/slurm/path
export PATH
"""
_SHOW_NODE = 'exec scontrol --all --oneliner show node "$SLURM_TPU_NODE"'
_NOT_REGISTERED = re.compile(r"\bState=\S*(POWERING_UP|POWERED_DOWN|NOT_RESPONDING)")
_HARMLESS = "specified more than once"  # of each key that our Include overrides
_TIME_STAMP = re.compile(r"^\[[^]]*] ", re.MULTILINE)

NO_CONFIGURATION = (
    "the controller gave no configuration: check the {auth} key, slurm.controller, the firewall "
    "and the image's Slurm version"
)
# What slurmd logs, and the advice for it. One of the first kind ends the boot.
_FATAL = {
    "cannot stat file": "Slurm's configuration includes a file that this worker lacks",
    "key file is insecure": "give the key file mode 600",
    # It is also the answer to a slurmd that is too new, whose key is never looked at.
    "Protocol authentication error": "the controller refused this worker: check the {auth} key, "
    "the controller's clock and the image's Slurm version",
    "Incompatible versions": "the controller refused this worker: check the image's Slurm version",
}
_FAILED_ATTEMPT = {
    "failed to load configs": NO_CONFIGURATION,
    "Unable to register:": "slurmd cannot register: check that workers can reach the address in "
    "SlurmctldHost, at SlurmctldPort",
}


class Registration:
    """Tracks the registration of the slurmd in one container, for one boot."""

    def __init__(self, container: str, routes: Routes) -> None:
        self._container = container
        self._unchecked = dict(routes)
        self._failures = 0
        self._started = self._quiet_since = time.monotonic()

    def is_done(self) -> bool:
        """Whether slurmd has registered. Raises BootError once it is clear that it will not.

        Where scontrol is missing or fails, a slurmd that has long been quiet has to do.
        """
        log = _log(self._container)
        if _decisive_line(log):
            raise BootError(_last_errors(log))
        failures = sum(map(_is_failed_attempt, log))
        if failures != self._failures:
            self._failures, self._quiet_since = failures, time.monotonic()
        if node := controllers_view(self._container):
            return not _NOT_REGISTERED.search(node)
        if time.monotonic() - self._started >= ROUTE_CHECK:
            self._check_routes()
        return time.monotonic() - self._quiet_since >= QUIET

    def _check_routes(self) -> None:
        """Raise if no controller answers. Once only, as slurmctld logs each empty connection."""
        unchecked, self._unchecked = self._unchecked, {}
        for setting, places in unchecked.items():
            if not any(map(_accepts, places)):
                tried = ", ".join(f"{host} port {port}" for host, port in places)
                raise BootError(
                    f"no controller answers at {tried}: check {setting} and the firewall"
                )


def is_registered(container: str) -> bool:
    """Whether the controller answers, and has this host's slurmd."""
    node = controllers_view(container)
    return bool(node) and not _NOT_REGISTERED.search(node)


def controllers_view(container: str) -> str:
    """Returns this node's line of `scontrol show node`, or "" if there is no answer."""
    return _ask(container, _SHOW_NODE)


def controllers_config(container: str) -> str:
    return _ask(container, "exec scontrol show config")


def _ask(container: str, command: str) -> str:
    script = _ASK + command
    try:
        return run("docker", "exec", container, "/bin/sh", "-ec", script, timeout=ASK_TIMEOUT)
    except BootError:
        return ""


def _accepts(place: tuple[str, int]) -> bool:
    try:
        socket.create_connection(place, CONNECT_TIMEOUT).close()
    except OSError:
        return False
    return True


def last_errors(container: str) -> str:
    return _last_errors(_log(container))


def _log(container: str) -> list[str]:
    return _TIME_STAMP.sub("", docker.output(container, LOG_LINES)).splitlines()


def _is_failed_attempt(line: str) -> bool:
    return any(sign in line for sign in _FAILED_ATTEMPT)


def _decisive_line(log: list[str]) -> str:
    """The first line that shows that slurmd will not register, or ""."""
    failures = 0
    for line in log:
        failures += _is_failed_attempt(line)
        if failures >= ATTEMPTS or any(sign in line for sign in _FATAL):
            return line
    return ""


def _last_errors(log: list[str]) -> str:
    """The log's last errors, without repeats, and few enough to fit a node's Reason.

    They end at any decisive line, so that the report is the same whenever the log is read.
    """
    if decisive := _decisive_line(log):
        log = log[: log.index(decisive) + 1]
    lines = dict.fromkeys(log)
    errors = [line for line in lines if docker.ERROR_LINE.search(line) and _HARMLESS not in line]
    return last_lines("\n".join(errors or lines), 3)


def with_advice(error: str, auth: str) -> str:
    """The error with advice on its last known cause, first, as a node's Reason is cut short."""
    advice = {**_FATAL, **_FAILED_ATTEMPT}
    sign = max(advice, key=error.rfind)
    return f"{advice[sign].format(auth=auth)}. {error}" if sign in error else error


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
