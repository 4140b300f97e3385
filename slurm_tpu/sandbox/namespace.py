"""Makes the sandbox's machines out of Linux namespaces, and joins them in one network.

A namespace lives exactly as long as the process that made it. The network is a bridge on the
controller, with no route out.
"""

import ctypes
import ipaddress
import os
import secrets
import shlex
import signal
import stat
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import slurm_tpu
from slurm_tpu.errors import Error

T = TypeVar("T")
Word = str | Path

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# Process 1 reaps orphans until its one child has read the end of a pipe that the creator holds.
# However the creator dies, the pipe closes, and the kernel then ends all that runs inside.
_FIRST_PROCESS = "read -r pid _ </proc/self/stat && mount -t proc proc /proc && echo $pid && read _"
UNSHARE = (
    *("unshare", "--fork", "--kill-child", "--pid", "--net", "--mount", "--uts", "--ipc"),
    *("tini", "--", "sh", "-c", _FIRST_PROCESS),
)

CONTROLLER_NAME = "ctl"
REGISTRY_NAME = "registry.internal"  # another name of the controller
CONTROLLER_ADDRESS = "10.0.0.1"
PLACEHOLDER_ADDRESS = "10.0.0.254"  # on the bridge's network, and never assigned
FIRST_NODE_ADDRESS = ipaddress.IPv4Address("10.0.1.1")
_PREFIX_LENGTH = 8
BRIDGE = "sandbox0"
_CLONE_NEWNET = 0x40000000


class SandboxError(Error):
    """A part of the sandbox could not be set up."""


class CommandRunner:
    """Runs commands in this process's namespaces, or in those that its `nsenter` prefix enters."""

    def __init__(self, nsenter: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self.nsenter = tuple(nsenter)
        self.env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", **(env or {})}

    def within(self, pid: int) -> "CommandRunner":
        """Returns a runner for the namespaces of a process that is visible from here."""
        enter = ("nsenter", f"--target={pid}", "--pid", "--net", "--mount", "--uts", "--ipc")
        return CommandRunner((*self.nsenter, *enter), self.env)

    def argv(
        self,
        *command: Word,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        cwd: Word = "/",
    ) -> list[str]:
        """Returns a command line that runs `command` here, without the caller's environment."""
        become = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups")
        variables = {**self.env, "USER": user, "LOGNAME": user, **(env or {})}
        return [
            *self.nsenter,
            *(become if user != "root" else ()),
            *("env", "--ignore-environment", f"--chdir={cwd}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *map(str, command),
        ]

    def run(
        self,
        *command: Word,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        cwd: Word = "/",
        stdin: str = "",
        check: bool = True,
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self.argv(*command, user=user, env=env, cwd=cwd),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env={"PATH": SYSTEM_PATH},
        )
        if check and result.returncode:
            said = (result.stderr + result.stdout).strip()
            raise SandboxError(
                f"{shlex.join(map(str, command))} exited {result.returncode}: {said}"
            )
        return result

    def spawn(
        self, *command: Word, log: Path, user: str = "root", env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Starts a daemon in its own session, which the terminal's Ctrl-C does not reach."""
        with log.open("ab") as output:
            return subprocess.Popen(
                self.argv(*command, user=user, env=env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                env={"PATH": SYSTEM_PATH},
            )

    def bind(self, source: Word, target: Word) -> None:
        self.run("mount", "--rbind", source, target)

    def overlay(self, target: Word, *layers: Path, upper: Path | None = None) -> None:
        """Mounts `layers` at `target`, the first on top. Writes go to `upper`, or are refused."""
        options = "lowerdir=" + ":".join(map(str, layers))
        if upper:
            work = upper.with_name(upper.name + ".work")
            for folder in (upper, work):
                folder.mkdir(parents=True, exist_ok=True)
            options += f",upperdir={upper},workdir={work}"
        self.run("mount", "-t", "overlay", "-o", options, "overlay", target)


class Namespace(CommandRunner):
    """A machine with its own processes, network, mounts and host name."""

    def __init__(self, parent: CommandRunner, hostname: str, launcher: Sequence[Word] = ()) -> None:
        self._holder = subprocess.Popen(
            parent.argv(*launcher, *UNSHARE),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            env={"PATH": SYSTEM_PATH},
        )
        self._daemons: list[subprocess.Popen[bytes]] = []
        assert self._holder.stdout
        answer = self._holder.stdout.readline().strip()
        if not answer.isdigit():
            self.close()
            raise SandboxError(f"cannot make a namespace on this machine: {answer}")
        self.pid = int(answer)  # as the parent sees it
        super().__init__(parent.within(self.pid).nsenter, parent.env)
        self.run("hostname", hostname)

    def spawn(
        self, *command: Word, log: Path, user: str = "root", env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        self._daemons.append(super().spawn(*command, log=log, user=user, env=env))
        return self._daemons[-1]

    def close(self) -> None:
        """Kills every process inside at once."""
        for daemon in self._daemons:
            daemon.send_signal(signal.SIGCONT)  # nsenter stops with its command, and must reap it
        if self._holder.returncode is None:
            self._holder.communicate("\n")
        for daemon in self._daemons:
            daemon.wait()


def wait_for(probe: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Polls until `probe` returns something true, and returns that.

    It sleeps for longer than each probe took, so that polling does not starve what it waits for.
    """
    deadline = time.monotonic() + timeout
    pause = 0.02
    while True:
        began = time.monotonic()
        if found := probe():
            return found
        if began > deadline:
            raise SandboxError(f"waited {timeout:.0f} s for {what}")
        time.sleep(max(pause, min(2 * (time.monotonic() - began), 5)))
        pause = min(pause * 1.5, 0.5)


def await_daemon(daemon: subprocess.Popen[bytes], ready: Callable[[], bool], log: Path) -> None:
    """Waits until a daemon is ready. If it dies first, raises with the end of its log."""
    wait_for(lambda: daemon.poll() is not None or ready(), f"{log.stem} to start")
    if daemon.returncode is not None:
        log_tail = log.read_text(errors="replace").splitlines()[-10:]
        raise SandboxError("\n".join((f"{log.stem} did not start:", *log_tail)))


def write_file(path: Path, content: str | bytes, mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)
    return path


def require_root() -> None:
    if os.geteuid():
        raise SandboxError("the sandbox makes namespaces and mounts, so it needs root: use sudo")


def make_bridge(controller: CommandRunner) -> None:
    _ip(
        controller,
        "link set lo up",
        f"link add {BRIDGE} address {mac(CONTROLLER_ADDRESS)} type bridge",
        f"address add {CONTROLLER_ADDRESS}/{_PREFIX_LENGTH} dev {BRIDGE}",
        f"link set {BRIDGE} up",
    )


def plug_in(controller: CommandRunner, machine: Namespace, address: str) -> None:
    """Connects the machine to the controller's bridge, at that address."""
    port = f"port{secrets.token_hex(4)}"
    _ip(
        controller,
        f"link add {port} type veth peer name eth0 address {mac(address)} netns {machine.pid}",
        f"link set {port} master {BRIDGE} up",
    )
    _ip(
        machine,
        "link set lo up",
        f"address add {address}/{_PREFIX_LENGTH} dev eth0",
        "link set eth0 up",
    )


def call_inside(controller: Namespace, function: Callable[[], T]) -> T:
    """Calls `function` on a temporary thread that has joined the sandbox's network."""

    def join_and_call() -> T:
        with open(f"/proc/{controller.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise SandboxError(f"cannot join the network: {os.strerror(ctypes.get_errno())}")
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(join_and_call).result()


def resolver_files(hosts: dict[str, str]) -> dict[str, str]:
    """Returns files for /etc that resolve `hosts` (name to address), and fail others at once."""
    known = {"localhost": "127.0.0.1", **hosts}
    return {
        "hosts": "".join(f"{address} {name}\n" for name, address in known.items()),
        "resolv.conf": "nameserver 127.0.0.1\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }


def python_folders() -> list[Path]:
    """Returns the folders of the interpreter, its libraries and this package."""
    libraries = (path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    installed = (sys.prefix, sys.base_prefix, sysconfig.get_path("scripts"))
    return [Path(path) for path in (*installed, *libraries, *slurm_tpu.__path__)]


def expose(
    runner: CommandRunner, folders: Iterable[Path], covers: dict[Path, Path], scratch: Path
) -> None:
    """Mounts `covers` (target to source), and keeps `folders` readable by every user inside.

    This lets the sandbox's users run our Python even from a folder that is closed to them, with no
    change to the real machine. Inside the namespace, an empty folder covers the closed one, and
    only the wanted folders are mounted back at their own paths.
    """
    present = [folder for folder in folders if folder.is_dir()]
    wanted = _outermost((*present, *map(Path.resolve, present)))
    closed = _outermost(
        parent
        for folder in wanted
        for parent in (folder, *folder.parents)
        if not _is_open(parent) and not _is_under(parent, covers)
    )
    hidden = [folder for folder in wanted if _is_under(folder, [*closed, *covers])]
    for index, folder in enumerate(hidden):
        _set_aside(runner, folder, scratch / str(index))
    for folder in closed:
        runner.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for target, source in covers.items():
        runner.bind(source, target)
    for index, folder in enumerate(hidden):
        runner.run("install", "-d", folder)
        runner.bind(scratch / str(index), folder)


def mac(address: str) -> str:
    """Returns a MAC address made from the IP address, so that ARP entries survive a reboot."""
    return "42:01:" + ipaddress.IPv4Address(address).packed.hex(":")


def _ip(runner: CommandRunner, *commands: str) -> None:
    runner.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")


def _set_aside(runner: CommandRunner, folder: Path, spot: Path) -> None:
    spot.mkdir(parents=True)
    if _is_open(folder):
        runner.bind(folder, spot)
    else:  # made under a strict umask, so its files are closed too
        runner.run("cp", "--archive", "--no-target-directory", folder, spot)
        runner.run("chmod", "--recursive", "a+rX", spot)


def _is_open(folder: Path) -> bool:
    return bool(folder.stat().st_mode & stat.S_IXOTH)


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _outermost(folders: Iterable[Path]) -> list[Path]:
    unique = set(folders)
    return sorted(folder for folder in unique if unique.isdisjoint(folder.parents))
