"""Waiting until a service is ready or slurmd has registered, and finding out why it has not.

A slurmd that lacks a file, a key or a route may keep trying for ever, so its log is read too.
"""

from __future__ import annotations

import re
import shlex
import socket
import time
from http.client import HTTPException
from typing import Callable, Dict, List, Tuple

from slurm_tpu.worker import docker, protocol
from slurm_tpu.worker.metadata import DIRECT_OPENER
from slurm_tpu.worker.settings import Probe, Slurm
from slurm_tpu.worker.system import BootError, last_lines, run

# The controllers' hosts and ports, by the setting that names them. One for each must answer.
Routes = Dict[str, List[Tuple[str, int]]]

_ASK_TIMEOUT = 10
_LOG_LINES = 1000
_ATTEMPTS = 2  # that must fail, because the first may have met a restart of slurmctld
_CONNECT_TIMEOUT = 3
ROUTE_CHECK = 20  # seconds; where packets are dropped, slurmd may take minutes to complain
QUIET = 30  # seconds, within which slurmd logs an attempt that fails

# scontrol would wait for a configuration that slurmd has not fetched yet, so this fails at once.
_PREPARE_SCONTROL = f"""
export SLURM_CONF={protocol.SLURM_CONF}
test -e $SLURM_CONF
read -r PATH <{protocol.PATH_FILE}
export PATH
"""
_NOT_REGISTERED = re.compile(r"\bState=\S*(POWERING_UP|POWERED_DOWN|NOT_RESPONDING)")
_HARMLESS = "specified more than once"  # Slurm says this of each key that our Include overrides
_TIME_STAMP = re.compile(r"^\[[^]]*] ", re.MULTILINE)

_NO_CONFIGURATION = (
    "the controller gave no configuration: check the {auth} key, the controller's address, the "
    "firewall and the image's Slurm version"
)
# Errors in slurmd's log that end the boot at once, each with advice for the admin.
_FATAL = {
    "cannot stat file": "Slurm's configuration includes a file that this worker lacks",
    "key file is insecure": "give the key file mode 600",
    # slurmctld also says this to a slurmd that is too new, without looking at its key.
    "Protocol authentication error": "the controller refused this worker: check the {auth} key, "
    "the controller's clock and the image's Slurm version",
    "Incompatible versions": "the controller refused this worker: check the image's Slurm version",
}
# Errors that slurmd logs before it tries again.
_FAILED_ATTEMPT = {
    "failed to load configs": _NO_CONFIGURATION,
    "Unable to register:": "slurmd cannot register: check that workers can reach the address in "
    "SlurmctldHost, at SlurmctldPort",
}

POLL = 0.5
_PROBE_TIMEOUT = 10
_SERVICE_RESTARTS = 10  # with Docker's back-off, about two minutes of failing at once
_SLURMD_RESTARTS = 2
_SLURMD_TIMEOUT = 300


def await_service(name: str, probe: Probe) -> None:
    _await(name, lambda: passes(name, probe), probe.timeout, _SERVICE_RESTARTS, docker.last_output)


def await_slurmd(name: str, auth: str = "munge", routes: Routes | None = None) -> None:
    """Waits until slurmd has registered. Raises BootError with the cause if it does not."""
    registration = Registration(name, routes or {})
    try:
        _await(
            name,
            registration.is_done,
            _SLURMD_TIMEOUT,
            _SLURMD_RESTARTS,
            lambda name: _last_errors(_log(name)),
        )
    except BootError as error:
        raise BootError(_with_advice(str(error), auth)) from error


def is_registered(container: str) -> bool:
    """Returns whether slurmctld answers and shows this host's slurmd as registered."""
    node = show_node(container)
    return bool(node) and not _NOT_REGISTERED.search(node)


def show_node(container: str) -> str:
    """Returns this node's line of `scontrol show node`, or "" if there is no answer."""
    return _ask(container, 'exec scontrol --all --oneliner show node "$SLURM_TPU_NODE"')


def scontrol(container: str, *arguments: str) -> str:
    """Runs scontrol in the container and returns its output, or "" if it fails."""
    return _ask(container, shlex.join(["exec", "scontrol", *arguments]))


def passes(name: str, probe: Probe) -> bool:
    """Returns whether the service in the container `name` passes its readiness probe."""
    try:
        if probe.http:
            DIRECT_OPENER.open(probe.http, timeout=_PROBE_TIMEOUT).close()
        elif probe.tcp:
            socket.create_connection(("localhost", probe.tcp), _PROBE_TIMEOUT).close()
        else:
            run("docker", "exec", name, *probe.command, timeout=_PROBE_TIMEOUT)
    except (OSError, HTTPException, BootError):
        return False
    return True


def controller_routes(slurm: Slurm, added: dict[str, str]) -> Routes:
    """Returns the hosts and ports at which slurmd will try to reach a controller.

    `added` has the addresses of the names that this host cannot resolve.
    """
    written = {
        "SlurmctldHost": [(name, slurm.port) for name in slurm.names],
        "slurm.controller": slurm.endpoints,
    }
    return {
        setting: [(added.get(host, host), port) for host, port in places]
        for setting, places in written.items()
        if places
    }


class Registration:
    """Tracks the registration of the slurmd in one container, for one boot."""

    def __init__(self, container: str, routes: Routes) -> None:
        self._container = container
        self._unchecked = dict(routes)
        self._failures = 0
        self._started = self._quiet_since = time.monotonic()

    def is_done(self) -> bool:
        """Returns whether slurmd has registered. Raises BootError if it clearly will not.

        If scontrol is missing or fails, slurmd counts as registered once it has logged no failure
        for QUIET seconds.
        """
        log = _log(self._container)
        if _decisive_line(log):
            raise BootError(_last_errors(log))
        failures = sum(map(_is_failed_attempt, log))
        if failures != self._failures:
            self._failures, self._quiet_since = failures, time.monotonic()
        if node := show_node(self._container):
            return not _NOT_REGISTERED.search(node)
        if time.monotonic() - self._started >= ROUTE_CHECK:
            self._check_routes()
        return time.monotonic() - self._quiet_since >= QUIET

    def _check_routes(self) -> None:
        """Raises BootError if no controller accepts a connection.

        The routes are checked only once, because slurmctld logs each empty connection.
        """
        unchecked, self._unchecked = self._unchecked, {}
        for setting, places in unchecked.items():
            if not any(map(_accepts, places)):
                tried = ", ".join(f"{host} port {port}" for host, port in places)
                raise BootError(
                    f"no controller answers at {tried}: check {setting} and the firewall"
                )


def _ask(container: str, command: str) -> str:
    script = _PREPARE_SCONTROL + command
    try:
        return run("docker", "exec", container, "/bin/sh", "-ec", script, timeout=_ASK_TIMEOUT)
    except BootError:
        return ""


def _accepts(place: tuple[str, int]) -> bool:
    try:
        socket.create_connection(place, _CONNECT_TIMEOUT).close()
    except OSError:
        return False
    return True


def _log(container: str) -> list[str]:
    return _TIME_STAMP.sub("", docker.output(container, _LOG_LINES)).splitlines()


def _is_failed_attempt(line: str) -> bool:
    return any(sign in line for sign in _FAILED_ATTEMPT)


def _decisive_line(log: list[str]) -> str:
    """Returns the first line of the log that shows that slurmd will not register, or ""."""
    failures = 0
    for line in log:
        failures += _is_failed_attempt(line)
        if failures >= _ATTEMPTS or any(sign in line for sign in _FATAL):
            return line
    return ""


def _last_errors(log: list[str]) -> str:
    """Returns the log's last errors, without repeats, and few enough to fit a node's Reason.

    The errors end at any decisive line, so that the report is the same whenever the log is read.
    """
    if decisive := _decisive_line(log):
        log = log[: log.index(decisive) + 1]
    lines = dict.fromkeys(log)
    errors = [line for line in lines if docker.ERROR_LINE.search(line) and _HARMLESS not in line]
    return last_lines("\n".join(errors or lines), 3)


def _with_advice(error: str, auth: str) -> str:
    """Returns the error with advice on its last known cause.

    The advice comes first, because a node's Reason is cut short.
    """
    advice = {**_FATAL, **_FAILED_ATTEMPT}
    sign = max(advice, key=error.rfind)
    return f"{advice[sign].format(auth=auth)}. {error}" if sign in error else error


def _await(
    name: str,
    ready: Callable[[], bool],
    timeout: int,
    restarts: int,
    read_errors: Callable[[str], str],
) -> None:
    deadline = time.monotonic() + timeout
    while True:
        state = docker.state(name)
        if state.running and ready():
            return
        if state.exited or state.restarts > restarts:
            raise BootError(f"{name} exited: {read_errors(name)}")
        if time.monotonic() > deadline:
            raise BootError(f"{name} was not ready after {timeout} s: {read_errors(name)}")
        time.sleep(POLL)
