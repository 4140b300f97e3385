"""Powering off a Compute Engine host that no controller will release, so that its bill ends.

There are two cases: a host that never joins the cluster, and a dynamic slice that is idle while its
controller is gone. Powering off one VM fails the whole slice, so any sign of use prevents it.
"""

from __future__ import annotations

import errno
import itertools
import json
import logging
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Callable

from slurm_tpu.worker import containers, readiness, system
from slurm_tpu.worker.metadata import ThisHost, discover, with_name, worker_number
from slurm_tpu.worker.protocol import KEEP_PATTERN
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.system import LIB_DIR, Process, run, write

log = logging.getLogger(__name__)

# These files are on the boot disk, so that they survive a repair of the VM.
JOINED = LIB_DIR / "joined"  # an admin creates it to keep the host up, whatever happens
REGISTERED = LIB_DIR / "registered"
LAST_ANSWER = LIB_DIR / "last-answer.json"

_IDLE_LIMIT = 3600  # seconds with no controller and no user's process
_ROUND = 60  # seconds between checks of the processes. The first host asks slurmctld each round
_OTHER_HOSTS_ASK_EVERY = 10  # rounds, which keeps slurmctld's load low
PORT = 819  # where a host tells its slice whether it is idle; no job can listen below 1024
_PEER_TIMEOUT = 10
_IDLE, _IN_USE = b"idle\n", b"in use\n"
# `poweroff` asks logind, which refuses even root while apt or anyone else inhibits a shutdown.
_POWER_OFF = (
    "systemctl",
    "start",
    "--no-block",
    "--job-mode=replace-irreversibly",
    "poweroff.target",
)
_POWERED_DOWN = re.compile(r"\bState=\S*POWERED_DOWN")


def watch(settings: Settings, started: Path, private: Path) -> None:
    """Powers the host off if it never registers, or once it is idle with no controller."""
    unjoined = Thread(target=power_off_unless_joined, args=(settings.power_off_after, started))
    unjoined.start()
    if not settings.tpu_service:  # it may be serving, with no job and no controller
        host = discover(with_name(settings.tpu), worker_number())
        idleness = Idleness(partial(_has_users, private), time.monotonic())
        if len(host.peers) > 1:
            listener = socket.create_server(("", PORT))
            Thread(target=tell_peers, args=(listener, idleness), daemon=True).start()
        power_off_when_idle(host, idleness)
    unjoined.join()


def record_registration() -> None:
    write(REGISTERED, b"", 0o644)
    _ask_controller()


def power_off_unless_joined(seconds: int, started: Path) -> None:
    """Powers the host off if its slurmd has not registered after `seconds`.

    Google may grant an instance group while the controller is dead. `started` exists once a job has
    run here, which can happen on a slurmd that registered late.
    """
    time.sleep(seconds)
    if JOINED.exists() or REGISTERED.exists():
        return
    if started.exists() or readiness.is_registered(containers.SLURMD):
        record_registration()
        return
    log.warning("slurmd has not registered in %d s: powering off", seconds)
    run(*_POWER_OFF)


@dataclass
class Idleness:
    """Tracks when this host last had a reason to be up."""

    has_users: Callable[[], bool]
    since: float  # by the monotonic clock

    def has_expired(self) -> bool:
        answer = _last_answer()
        is_wanted = answer is None or answer.static or answer.kept_until > time.time()
        if is_wanted or JOINED.exists() or self.has_users():
            self.since = time.monotonic()
        return time.monotonic() - self.since >= _IDLE_LIMIT


def power_off_when_idle(host: ThisHost, idleness: Idleness) -> None:
    """Powers the host off once all hosts of its slice are idle and have no controller."""
    peers = [address for name, address in host.peers.items() if name != host.name]
    for number in itertools.count():
        expired = idleness.has_expired()
        if expired or host.worker == 0 or number % _OTHER_HOSTS_ASK_EVERY == 0:
            answer = _ask_controller()
            if answer and answer.powered_up:
                idleness.since = time.monotonic()
        if expired and _all_idle(peers) and idleness.has_expired():
            break
        time.sleep(_ROUND)
    log.warning("no controller and no user's process for %d s: powering off", _IDLE_LIMIT)
    run(*_POWER_OFF)


def tell_peers(listener: socket.socket, idleness: Idleness) -> None:
    """Tells each caller whether this host is idle. It reads nothing, so no caller can stall it."""
    while listener.fileno() >= 0:
        with suppress(OSError), listener.accept()[0] as peer:
            peer.sendall(_IDLE if idleness.has_expired() else _IN_USE)


def has_user_process(table: dict[int, Process], is_inside: Callable[[int], bool]) -> bool:
    """Returns whether the slurmd container has a job's task, or any process that is not root's.

    With no controller, slurmstepd outlives its job, and so does the `sleep` of an extern step.
    """

    def is_users(pid: int) -> bool:
        process, above = table[pid], list(system.ancestors(table, pid))
        if process.uid != 0:
            return any(map(is_inside, [pid, *above]))
        if process.is_slurmstepd or not above:
            return False
        is_extern = process.name == "sleep" and table[above[0]].is_slurmstepd
        return not is_extern and any(table[up].is_slurmstepd for up in above)

    return any(map(is_users, table))


@dataclass(frozen=True)
class _Answer:
    """Holds what slurmctld says about this node.

    Whether a slice is static is not in the host's settings, because it can change with no new TPU.
    """

    powered_up: bool
    static: bool
    kept_until: float
    slurmd_port: int


def _all_idle(peers: list[str]) -> bool:
    answer = _last_answer()
    if answer is None or not all(peers):
        return False
    with ThreadPoolExecutor(max_workers=32) as pool:
        return all(pool.map(partial(_is_idle, slurmd_port=answer.slurmd_port), peers))


def _is_idle(address: str, slurmd_port: int) -> bool:
    """Returns whether a peer says that it is idle, or has powered off.

    A firewall can also cause silence, so a silent peer counts as off only if its slurmd is silent
    too.
    """
    try:
        with socket.create_connection((address, PORT), _PEER_TIMEOUT) as peer, suppress(OSError):
            return peer.recv(len(_IN_USE)) == _IDLE
    except OSError as error:
        return _is_silence(error) and _is_silent(address, slurmd_port)
    return False


def _is_silent(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), _PEER_TIMEOUT).close()
    except OSError as error:
        return _is_silence(error)
    return False


def _is_silence(error: OSError) -> bool:
    return isinstance(error, socket.timeout) or error.errno == errno.EHOSTUNREACH


def _ask_controller() -> _Answer | None:
    """Returns slurmctld's answer, if any, and saves it for when slurmctld is gone."""
    answer = _read_answer()
    if answer and answer != _last_answer():
        with suppress(OSError):  # with no record, the host stays up
            write(LAST_ANSWER, json.dumps(asdict(answer)).encode(), 0o644)
    return answer


def _last_answer() -> _Answer | None:
    try:
        return _Answer(**json.loads(LAST_ANSWER.read_text()))
    except (OSError, ValueError):
        return None


def _read_answer() -> _Answer | None:
    """Asks slurmctld about this node. Returns None unless every question is answered."""
    node = readiness.show_node(containers.SLURMD)
    config = node and readiness.scontrol(containers.SLURMD, "show", "config")
    name = re.match(r"NodeName=(\S+)", node)
    port = re.search(r"^SlurmdPort *= (\d+)", config, re.MULTILINE)
    excluded = re.search(r"^SuspendExcNodes *= *(.*)", config, re.MULTILINE)
    if not (name and port and excluded):
        return None
    hostlist = re.sub(r":\d+", "", excluded[1]) or "(null)"  # a part may end in a count
    static = readiness.scontrol(containers.SLURMD, "show", "hostnames", hostlist).split()
    if not static:  # scontrol takes "(null)" for a name, so even an empty setting gives one
        return None
    kept = KEEP_PATTERN.search(node)
    until = datetime.fromisoformat(f"{kept[1]}+00:00").timestamp() if kept else 0
    return _Answer(not _POWERED_DOWN.search(node), name[1] in static, until, int(port[1]))


def _has_users(private: Path) -> bool:
    return has_user_process(system.read_processes(), partial(system.is_in_container, private))
