"""Runs a real slurmctld and munged on a machine of their own, with bare slurmds as nodes."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from slurm_tpu.sandbox import namespace, suites
from slurm_tpu.sandbox.namespace import (
    SYSTEM_PATH,
    CommandRunner,
    Namespace,
    SandboxError,
    Word,
    await_daemon,
    require_root,
    write_file,
)

USER = "ada"  # an ordinary user, who has an account on the controller only
UIDS = {"slurm": 64030, USER: 4242}
SLURM_CONF = "/etc/slurm/slurm.conf"
CONTROLLER = f"{namespace.CONTROLLER_ADDRESS}:6817"

# The settings that any Slurm needs here. None is about nodes, scheduling or power saving.
BASE_CONF = f"""\
ClusterName=lab
SlurmctldHost={namespace.CONTROLLER_NAME}({namespace.CONTROLLER_ADDRESS})
SlurmUser=slurm
StateSaveLocation=/var/spool/slurmctld
SlurmctldPidFile=/var/spool/slurmctld/pid
SlurmdSpoolDir=/var/spool/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
"""

# The lines of slurm.conf that go with start_slurmdbd().
ACCOUNTING_CONF = "AccountingStorageType=accounting_storage/slurmdbd\n"

_SLURMDBD_CONF = """\
DbdHost=localhost
SlurmUser=slurm
PidFile=/var/spool/slurmctld/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_MARIADB = ("--no-defaults", "--datadir=/run/mariadb", "--innodb-log-file-size=8M", "--user=root")
_CLIENTS = (
    *("sinfo", "squeue", "scontrol", "scancel", "sdiag", "sacctmgr"),
    *("sbatch", "srun", "salloc"),
)
_TOOLS = {"tini": "tini", "ip": "iproute2", "unshare": "util-linux", "hostname": "hostname"}
_SLURM = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sinfo": "slurm-client", "munged": "munge"}

# Runs outside the namespace, in a session of its own, so it outlives even a kill -9 of its parent.
_CLEANUP = """
folder=$1; shift; "$@"
exec >/dev/null 2>&1
rm -rf --one-file-system "$folder"
find /sys/fs/cgroup -maxdepth 2 -name "${folder##*/}" -exec find {} -type d -delete ';' -prune
"""

# Gives a node cgroups of its own under cgroup v1, as slurmd would otherwise use this machine's.
_OWN_CGROUPS = """
for tree in $(findmnt --noheadings --list --types=cgroup --output=TARGET); do
    parent=$tree
    for name; do
        mkdir -p "$parent/$name"
        for file in "$parent"/cpuset.cpus "$parent"/cpuset.mems; do
            [ ! -e "$file" ] || cat "$file" >"$parent/$name/${file##*/}"
        done
        parent=$parent/$name
    done
    mount --bind "$parent" "$tree"
done
"""


class Cluster:
    """A running cluster, for a `with` block. Write slurm.conf, then call start_slurmctld().

    `folder` has the same path inside and outside, and every user may read it. Four of its folders
    are also mounted inside: `etc` at /etc/slurm, `log` at /var/log, `spool` at /var/spool and
    `home` at /home.
    """

    def __init__(self, suite: str = suites.SYSTEM, expose: Iterable[Path] = ()) -> None:
        """Starts munged. `expose` names folders to make readable to all, besides Python's."""
        require_root()
        os.umask(0o022)  # the users inside read what is written from here
        require_programs(_TOOLS | (_SLURM if suite == suites.SYSTEM else {}))
        if not suites.is_fetched(suite):
            require_programs({"debootstrap": "debootstrap debian-archive-keyring"})
            suites.fetch(suite)
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-tpu-", dir="/var/tmp"))
        self.etc, self.log = self.folder / "etc", self.folder / "log"
        self.spool, self.home = self.folder / "spool", self.folder / "home"
        self.munge_key = self.folder / "munge.key"
        self._addresses: dict[str, str] = {}
        self._nodes: dict[str, Namespace] = {}
        self._slurmctld: subprocess.Popen[bytes] | None = None
        outside = CommandRunner(env=controller_env())
        cleanup: list[Word] = ["sh", "-c", _CLEANUP, "sh", self.folder]
        self.controller = Namespace(outside, namespace.CONTROLLER_NAME, cleanup)
        try:
            self._lay_out()
            self._mount(suite, expose)
            namespace.make_bridge(self.controller)
            self._munged = self._start_munged()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.controller.close()
        for node in self._nodes.values():
            node.close()

    def run(
        self,
        *command: Word,
        user: str = "root",
        env: dict[str, str] | None = None,
        stdin: str = "",
        check: bool = True,
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command on the controller, as root, `slurm` or USER, and waits for it."""
        home = home_of(user)
        env = {"HOME": home, **(env or {})}
        return self.controller.run(
            *command, user=user, env=env, cwd=home, stdin=stdin, check=check, timeout=timeout
        )

    def argv(self, *command: Word, user: str = "root") -> list[str]:
        """Returns the command line that `run` would use, for a caller that wants its own Popen."""
        home = home_of(user)
        return self.controller.argv(*command, user=user, env={"HOME": home}, cwd=home)

    def write(self, name: str, content: str, mode: int = 0o644) -> Path:
        """Puts a file beside slurm.conf."""
        return write_file(self.etc / name, content, mode)

    @cached_property
    def version(self) -> tuple[int, int]:
        year, month = re.findall(r"\d+", self.run("slurmctld", "-V").stdout)[:2]
        return int(year), int(month)

    @cached_property
    def bin_dir(self) -> Path:
        """Returns a folder of wrappers that run Slurm's commands in the caller's environment."""
        for name in (*_CLIENTS, "slurmctld"):
            enter = shlex.join((*self.controller.nsenter, name))
            script = f'#!/bin/sh\nPATH={SYSTEM_PATH} SLURM_CONF={SLURM_CONF} exec {enter} "$@"\n'
            write_file(self.folder / "bin" / name, script, 0o755)
        return self.folder / "bin"

    def render(self, *options: Word) -> dict[str, Any]:
        """Runs `slurm-tpu render`, adds the lines that it asks for, and returns its report."""
        said = self.run("slurm-tpu", "render", "--json", *options).stdout
        report: dict[str, Any] = json.loads(said)
        for step in report["steps"]:
            with (self.etc / Path(step["file"]).name).open("a") as file:
                print(step["line"], file=file)
        return report

    def start_slurmctld(self) -> None:
        self._slurmctld = spawn_slurmctld(self.controller, self.log / "slurmctld.log")

    def stop_slurmctld(self, signal: str = "TERM") -> None:
        assert self._slurmctld
        pid = (self.spool / "slurmctld/pid").read_text().strip()
        self.run("sh", "-c", 'kill -s "$1" "$2"', "sh", signal, pid)
        self._slurmctld.wait()

    def restart_munged(self) -> None:
        """Restarts munged, so that it reads `munge_key` again."""
        self.run("sh", "-c", 'kill "$(cat /run/munge/pid)"')
        self._munged.wait()
        self._munged = self._start_munged()

    def start_slurmdbd(self) -> None:
        """Starts slurmdbd, on an empty MariaDB in memory. slurm.conf needs ACCOUNTING_CONF."""
        require_programs(
            {"mariadbd": "mariadb-server-core", "my_print_defaults": "mariadb-client-core"}
        )
        self.run("mariadb-install-db", *_MARIADB, "--skip-test-db", "--skip-name-resolve")
        log = self.log / "mariadbd.log"
        local = ("--socket=/run/mariadb/socket", "--bind-address=127.0.0.1", "--skip-grant-tables")
        mariadbd = self.controller.spawn("mariadbd", *_MARIADB, *local, log=log)
        await_daemon(mariadbd, lambda: self.listens(3306), log)
        os.chown(self.write("slurmdbd.conf", _SLURMDBD_CONF, 0o600), UIDS["slurm"], UIDS["slurm"])
        log = self.log / "slurmdbd.log"
        slurmdbd = self.controller.spawn("slurmdbd", "-D", user="slurm", log=log)
        await_daemon(slurmdbd, lambda: self.listens(6819), log)

    def listens(self, port: int) -> bool:
        return _listens(self.controller, port)

    def address(self, node: str) -> str:
        """Returns the present or future address of the node's slurmd. No node's name resolves."""
        fresh = namespace.FIRST_NODE_ADDRESS + len(self._addresses)
        return self._addresses.setdefault(node, str(fresh))

    def start_slurmd(self, node: str, *options: str, address: str = "") -> None:
        """Boots a machine that runs only slurmd. A node that is powering up needs `-b`."""
        self.stop_slurmd(node)
        machine = self._nodes[node] = Namespace(self.controller, node)
        namespace.plug_in(self.controller, machine, address or self.address(node))
        if "cgroup" in (self.etc / "slurm.conf").read_text():
            machine.run("sh", "-ec", _OWN_CGROUPS, "sh", self.folder.name, node)
        machine.spawn("slurmd", "-D", "-N", node, *options, log=self.log / f"slurmd-{node}.log")

    def stop_slurmd(self, node: str) -> None:
        """Kills the node's machine at once, with its jobs."""
        if machine := self._nodes.pop(node, None):
            machine.close()

    def make_folder(self, path: Path, owner: str) -> Path:
        path.mkdir(parents=True, exist_ok=True)
        os.chown(path, UIDS[owner], UIDS[owner])
        return path

    def _lay_out(self) -> None:
        self.folder.chmod(0o755)
        self.log.mkdir()
        self.make_folder(self.spool / "slurmctld", "slurm")
        self.make_folder(self.home / USER, USER)
        self.write("cgroup.conf", "")
        write_file(self.munge_key, secrets.token_bytes(128), 0o400)
        names = (namespace.CONTROLLER_NAME, namespace.REGISTRY_NAME)
        known = dict.fromkeys(names, namespace.CONTROLLER_ADDRESS)
        for name, content in (namespace.resolver_files(known) | account_files(UIDS)).items():
            write_file(self.folder / "system" / name, content)
        (self.folder / "system/slurm").mkdir()
        (self.folder / "system/munge").mkdir()
        (self.folder / "system/munge/munge.key").symlink_to(self.munge_key)

    def _mount(self, suite: str, expose: Iterable[Path]) -> None:
        self.controller.overlay("/etc", Path("/etc"), upper=self.folder / "system")
        suites.mount(suite, self.controller)
        self.controller.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
        covers = {
            Path("/etc/slurm"): self.etc,
            Path("/var/log"): self.log,
            Path("/var/spool"): self.spool,
            Path("/home"): self.home,
        }
        folders = (*namespace.python_folders(), *expose)
        namespace.expose(self.controller, folders, covers, self.folder / "exposed")
        if self.version >= (23, 11):
            self.write("cgroup.conf", "CgroupPlugin=disabled\n")

    def _start_munged(self) -> subprocess.Popen[bytes]:
        log = self.log / "munged.log"
        self.run("mkdir", "-p", "/run/munge")
        munged = self.controller.spawn(
            *("munged", "--foreground", "--force", f"--key-file={self.munge_key}"),
            *("--seed-file=/run/munge/seed", "--pid-file=/run/munge/pid"),
            # The site's nodes share this daemon. Given this address, Slurm takes the caller's.
            "--origin=127.0.0.1",
            log=log,
        )
        await_daemon(munged, lambda: not self.run("munge", "-n", check=False).returncode, log)
        return munged


def spawn_slurmctld(runner: CommandRunner, log: Path) -> subprocess.Popen[bytes]:
    """Starts slurmctld, and waits until it answers. If it dies, raises with the end of its log."""
    daemon = runner.spawn("slurmctld", "-D", user="slurm", log=log)
    await_daemon(daemon, lambda: _listens(runner, 6817), log)
    await_daemon(daemon, lambda: not runner.run("squeue", check=False).returncode, log)
    return daemon


def controller_env() -> dict[str, str]:
    path = f"{SYSTEM_PATH}:{sysconfig.get_path('scripts')}"
    return {"PATH": path, "SLURM_CONF": SLURM_CONF, "NO_GCE_CHECK": "true"}


def home_of(user: str) -> str:
    return f"/home/{user}" if user == USER else "/"


def require_programs(packages: dict[str, str]) -> None:
    """Raises SandboxError if a program is missing. `packages` maps each to its Debian package."""
    if missing := [name for name in packages if not shutil.which(name, path=SYSTEM_PATH)]:
        wanted = " ".join(sorted({packages[name] for name in missing}))
        raise SandboxError(f"the sandbox needs {', '.join(missing)}: apt-get install {wanted}")


def account_files(uids: dict[str, int]) -> dict[str, str]:
    """Returns the passwd and group files for these users, root and nobody."""
    accounts = {"root": 0, **uids, "nobody": 65534}
    return {
        "passwd": "".join(
            f"{name}:x:{uid}:{uid}::{home_of(name)}:/bin/bash\n" for name, uid in accounts.items()
        ),
        "group": "".join(f"{name}:x:{uid}:\n" for name, uid in accounts.items()),
    }


def _listens(runner: CommandRunner, port: int) -> bool:
    return bool(runner.run("ss", "-Hltn", f"sport = :{port}").stdout)
