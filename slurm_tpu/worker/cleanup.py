"""Removing what a host's earlier users left, before another user's job starts on it.

The Prolog asks for this and waits. The agent does the work, because the image need not have the
tools for it, and the container cannot see what its image held.
"""

from __future__ import annotations

import logging
import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from slurm_tpu.worker import container_files, containers, docker, processes
from slurm_tpu.worker.container_files import Entry, Users
from slurm_tpu.worker.processes import Process
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.storage import is_within, on_host
from slurm_tpu.worker.system import RUN_DIR, TransientError, retry, run, run_alone

log = logging.getLogger(__name__)

FIRST_BOOT = ".first-boot"  # among the users' records: what is older came with the boot disk
_DOCKER_FILES = "/var/lib/docker"
_IN_MEMORY = ("tmpfs", "mqueue")
# Each kind of System V object: the column of its id in /proc/sysvipc, and its option of ipcrm.
_IPC = {"shm": ("shmid", "-m"), "sem": ("semid", "-s"), "msg": ("msqid", "-q")}
# A bind that is not recursive hides the mounts below a folder, so find cannot reach a share.
_DELETE_OWNED = """
mount --bind "$1" "$2"
find "$2" -mindepth 1 -uid "$3" -newercc "$4" '(' ! -type d -o -empty ')' -delete
"""


@dataclass(frozen=True)
class Mount:
    point: Path
    fs_type: str
    writable: bool
    upper: str  # an overlay's layer of changes


def prepare_host(private: Path) -> None:
    containers.USERS.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (containers.USERS / FIRST_BOOT).touch(exist_ok=False)
    private.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.mkfifo(private / containers.CLEANUP_FIFO, 0o600)


def serve(settings: Settings, private: Path) -> None:
    """Answers the Prolog's requests for ever, unless an earlier startup has left a server."""
    run_alone(private / "cleanup.lock", partial(_take_requests, settings, private))


def _take_requests(settings: Settings, private: Path) -> None:
    # It is open for writing too, so that the requests never come to an end.
    with open(os.open(private / containers.CLEANUP_FIFO, os.O_RDWR)) as requests:
        for request in requests:
            uid, prolog = request.split()
            try:
                clean_up_for(int(uid), settings)
                answer = "done"
            except Exception as error:  # whatever it is, the Prolog must hear of it
                log.exception("cannot clean up for uid %s", uid)
                answer = " ".join(str(error).split()) or repr(error)
            (private / f"cleanup.{prolog}").write_bytes(f"{answer}\n".encode(errors="replace"))


def clean_up_for(uid: int, settings: Settings) -> None:
    """Removes the traces of every other user who has had a job here and has none running now."""
    container = docker.inspect(containers.SLURMD)
    first_process = container["State"]["Pid"]
    recorded = {int(record.name) for record in containers.USERS.glob("[0-9]*")}
    staying = {uid, *_users_with_tasks(processes.read_table(), first_process)}
    # Nothing tells the files of root's jobs from those of the daemons and the site's hooks.
    users = Users(frozenset(recorded - staying - {0}), frozenset(staying - {0}))
    if users.leaving:
        log.info("cleaning up after uids %s", sorted(users.leaving))
        retry(partial(_kill_processes, users, first_process), pauses=(0.1, 0.5, 1, 2, 4))
        _remove_ipc_objects(users, first_process)
        _reset_container(users, container)
        for folder in _host_folders(container, settings):
            _clean_host_folder(users, folder)
    for gone in recorded - staying:
        (containers.USERS / str(gone)).unlink()


def _users_with_tasks(table: dict[int, Process], first_process: int) -> set[int]:
    """Returns the uids that run a task, as several can where an admin lets jobs share a host."""
    inside = _below(table, first_process)
    steps = {pid for pid in inside if table[pid].is_slurmstepd}
    return {table[pid].uid for pid in inside if steps & {*processes.ancestors(table, pid)}}


def _below(table: dict[int, Process], ancestor: int) -> list[int]:
    return [pid for pid in table if ancestor in processes.ancestors(table, pid)]


def _kill_processes(users: Users, first_process: int) -> None:
    """Kills what the Epilog had to spare while another job ran, as it could write new files."""
    table = processes.read_table()
    left = [pid for pid in _below(table, first_process) if table[pid].uid in users.leaving]
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if left:
        raise TransientError(f"process {left[0]} of uid {table[left[0]].uid} has not died")


def _remove_ipc_objects(users: Users, first_process: int) -> None:
    inside = ("nsenter", f"--target={first_process}", "--ipc")
    for kind, (id_column, option) in _IPC.items():
        header, *rows = map(str.split, run(*inside, "cat", f"/proc/sysvipc/{kind}").splitlines())
        objects = [{name: row[n] for n, name in enumerate(header)} for row in rows]
        if ids := [each[id_column] for each in objects if int(each["cuid"]) in users.leaving]:
            run(*inside, "ipcrm", *(f"{option}{id_}" for id_ in ids))


def _reset_container(users: Users, container: Any) -> None:
    """Resets the mounts that go with the container: its root, its image's volumes, /dev/shm."""
    process = Path(f"/proc/{container['State']['Pid']}")
    mounts = _read_mounts(process)
    volumes = {each["Destination"] for each in container["Mounts"] if each["Type"] == "volume"}
    binds = [each["Destination"] for each in container["Mounts"] if each["Type"] == "bind"]
    # With many layers, Docker gives the kernel only a relative path.
    upper = ((container.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
    with docker.original_files(container["Image"]) as original:
        for mount in mounts.values():
            point = str(mount.point)
            if point == "/":
                changes = upper or mount.upper
                top = Entry(mount.point, process / "root", original, _absolute(changes))
            elif point in volumes:
                top = Entry(mount.point, process / "root", original, None)
            elif _is_own_memory(mount, binds):
                top = Entry(mount.point, process / "root", None, None)
            else:
                continue
            container_files.reset(top, users, mounts)


def _absolute(path: str) -> Path | None:
    return Path(path) if path.startswith("/") else None


def _is_own_memory(mount: Mount, binds: list[str]) -> bool:
    is_the_hosts = any(is_within(str(mount.point), bind) for bind in binds)
    return mount.fs_type in _IN_MEMORY and mount.writable and not is_the_hosts


def _host_folders(container: Any, settings: Settings) -> list[Path]:
    """Returns the folders that jobs can write to on the host's boot disk or in its memory."""
    paths = [*(share.path for share in settings.shares), *(disk.path for disk in settings.disks)]
    storage = [os.path.realpath(on_host(settings, path)) for path in paths]
    mounts = _read_mounts(Path("/proc/self"))

    def is_local(folder: Path) -> bool:
        if any(is_within(str(folder), place) for place in storage) or not folder.is_dir():
            return False
        if is_within(_DOCKER_FILES, str(folder)):  # its layers have files of any uid
            return False
        mount = next(mounts[up] for up in (folder, *folder.parents) if up in mounts)
        return mount.point == Path("/") or mount.fs_type in _IN_MEMORY

    binds = (each for each in container["Mounts"] if each["Type"] == "bind" and each["RW"])
    return list(filter(is_local, {Path(each["Source"]).resolve() for each in binds}))


def _clean_host_folder(users: Users, folder: Path) -> None:
    """Deletes only what the users own and have written since the host's first boot."""
    script = ("unshare", "--mount", "sh", "-ec", _DELETE_OWNED, "sh", str(folder), str(RUN_DIR))
    for uid in users.leaving:
        run(*script, str(uid), str(containers.USERS / FIRST_BOOT))


def _read_mounts(process: Path) -> dict[Path, Mount]:
    """Returns the topmost mount at each place, as the process sees them."""
    mounts = {}
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        upper = re.search(r"\bupperdir=([^,]*)", fields[-1])
        fs_type, writable = fields[fields.index("-") + 1], fields[5].startswith("rw")
        mount = Mount(Path(point), fs_type, writable, upper[1] if upper else "")
        mounts[mount.point] = mount
    return mounts
