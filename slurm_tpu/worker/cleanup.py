"""Removing what a host's earlier users left, before another user's job starts on it.

The Prolog asks for this and waits. The agent does the work, because the image need not have the
tools for it, and the container cannot see what its image held.

The agent works as the host's root among names that users chose. So it looks up one name at a time
in a folder that it holds open, follows no link, and enters no other mount.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import signal
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, Collection, Iterator

from slurm_tpu.worker import containers, docker, logs, protocol, system
from slurm_tpu.worker.settings import Settings
from slurm_tpu.worker.storage import on_host
from slurm_tpu.worker.system import (
    RUN_DIR,
    BootError,
    Process,
    TransientError,
    is_within,
    open_folder,
    retry,
    run,
    run_alone,
)

log = logging.getLogger(__name__)

_FIRST_BOOT = ".first-boot"  # a file in USERS; any file that is older came with the boot disk
_IMAGE_STORES = ("/var/lib/docker", "/var/lib/containerd")
_IN_MEMORY = ("tmpfs", "mqueue")
# Each kind of System V object: the column of its id in /proc/sysvipc, and its option of ipcrm.
_IPC = {"shm": ("shmid", "-m"), "sem": ("semid", "-s"), "msg": ("msqid", "-q")}
# A bind that is not recursive hides the mounts below a folder, so find cannot reach a share.
_DELETE_OWNED = """
mount --bind "$1" "$2"
find "$2" -mindepth 1 -uid "$3" -newercc "$4" '(' ! -type d -o -empty ')' -delete
"""

_DELETE_WAIT = 2  # seconds


@dataclass(frozen=True)
class Users:
    leaving: frozenset[int]  # uids whose files go; never root's
    staying: frozenset[int]  # uids of the next job, and of the jobs that share the host with it

    def may_have_written(self, entry: os.stat_result) -> bool:
        """Returns whether a leaving user, in any group but root's, could write to it."""
        for_others = stat.S_IWOTH | (stat.S_IWGRP if entry.st_gid else 0)
        return bool(entry.st_mode & for_others) or entry.st_uid in self.leaving

    def may_have_replaced_entries(self, folder: os.stat_result) -> bool:
        """Returns whether a leaving user could remove or rename what others own in the folder."""
        if folder.st_mode & stat.S_ISVTX:
            return folder.st_uid in self.leaving
        return self.may_have_written(folder)


@dataclass(frozen=True)
class Entry:
    """Locates one file in the slurmd container, and the same file in a new one of its image."""

    path: Path  # as jobs see it
    live: Path
    original: Path | None  # None where the image lacks the folder above
    changes: Path | None  # in the overlay's upper layer, which spares a walk of the whole image

    def child(self, name: str) -> Entry:
        original = self.original / name if self.original else None
        changes = self.changes / name if self.changes else None
        return Entry(self.path / name, self.live / name, original, changes)


def prepare_host(private: Path) -> None:
    containers.USERS.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (containers.USERS / _FIRST_BOOT).touch(exist_ok=False)
    private.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.mkfifo(private / protocol.CLEANUP_FIFO, 0o600)


def serve(settings: Settings, private: Path) -> None:
    """Answers the Prolog's requests for ever, unless such a server is running already."""
    run_alone(private / "cleanup.lock", partial(_take_requests, settings, private))


def reset_mount(top: Entry, users: Users, mount_points: Collection[Path]) -> None:
    """Removes the leaving users' files from one mount, and puts back the image's that they changed.

    The `live` and `original` of `top` are the containers' roots, and its `path` is the mount's.
    """
    with ExitStack() as stack:
        live = _descend(stack, top.live, top.path)
        if live is None:  # the mount is a single file, as where Docker masks a part of /proc
            return
        original = top.original and _descend(stack, top.original, top.path)
        walk = _Walk(live, users, mount_points)
        walk.reset_entries(Entry(top.path, live, original, top.changes))
        if walk.trash:
            _delete_soon(walk.trash)


@dataclass(frozen=True)
class _Mount:
    point: Path
    fs_type: str
    writable: bool
    upper: str  # an overlay's layer of changes


def _take_requests(settings: Settings, private: Path) -> None:
    # The FIFO is open for writing too, so that reading it never reaches an end of file.
    with open(os.open(private / protocol.CLEANUP_FIFO, os.O_RDWR)) as requests:
        for request in requests:
            uid, prolog = request.split()
            try:
                _clean_up_for(int(uid), settings)
                answer = protocol.CLEANED
            except Exception as error:  # the Prolog waits for an answer, whatever fails
                log.exception("cannot clean up for uid %s", uid)
                answer = " ".join(str(error).split()) or repr(error)
            reply = private / protocol.CLEANUP_ANSWER.format(pid=prolog)
            reply.write_bytes(f"{answer}\n".encode(errors="replace"))


def _clean_up_for(uid: int, settings: Settings) -> None:
    """Removes the traces of every other user who has had a job here and has none running now."""
    container = docker.inspect(containers.SLURMD)
    first_process = container["State"]["Pid"]
    recorded = {int(record.name) for record in containers.USERS.glob("[0-9]*")}
    staying = {uid, *_users_with_tasks(system.read_processes(), first_process)}
    # Root's files stay, as its jobs' files cannot be told from the daemons' and the site's hooks'.
    users = Users(frozenset(recorded - staying - {0}), frozenset(staying - {0}))
    if users.leaving:
        log.info("cleaning up after uids %s", sorted(users.leaving))
        retry(partial(_kill_processes, users, first_process), pauses=(0.1, 0.5, 1, 2, 4))
        _remove_ipc_objects(users, first_process)
        for leaving in users.leaving:
            logs.set_aside(leaving, first_process)
        _reset_container(users, container)
        for folder in _host_folders(container, settings):
            _clean_host_folder(users, folder)
    for gone in recorded - staying:
        (containers.USERS / str(gone)).unlink()


def _users_with_tasks(table: dict[int, Process], first_process: int) -> set[int]:
    """Returns the uids that run a task, as several can where an admin lets jobs share a host."""
    inside = _below(table, first_process)
    steps = {pid for pid in inside if table[pid].is_slurmstepd}
    return {table[pid].uid for pid in inside if steps & {*system.ancestors(table, pid)}}


def _below(table: dict[int, Process], ancestor: int) -> list[int]:
    return [pid for pid in table if ancestor in system.ancestors(table, pid)]


def _kill_processes(users: Users, first_process: int) -> None:
    """Kills the leaving users' processes, which could write new files.

    The Epilog leaves them alone while another job runs on the host. Raises TransientError until
    none is left.
    """
    table = system.read_processes()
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
    """Resets the container's own mounts: its root, its image's volumes and /dev/shm."""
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
            reset_mount(top, users, mounts)


def _absolute(path: str) -> Path | None:
    return Path(path) if path.startswith("/") else None


def _is_own_memory(mount: _Mount, binds: list[str]) -> bool:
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
        if any(is_within(store, str(folder)) for store in _IMAGE_STORES):
            return False  # the images' layers have files of any uid
        mount = next(mounts[up] for up in (folder, *folder.parents) if up in mounts)
        return mount.point == Path("/") or mount.fs_type in _IN_MEMORY

    binds = (each for each in container["Mounts"] if each["Type"] == "bind" and each["RW"])
    return list(filter(is_local, {Path(each["Source"]).resolve() for each in binds}))


def _clean_host_folder(users: Users, folder: Path) -> None:
    """Deletes only what the users own and have written since the host's first boot."""
    script = ("unshare", "--mount", "sh", "-ec", _DELETE_OWNED, "sh", str(folder), str(RUN_DIR))
    for uid in users.leaving:
        run(*script, str(uid), str(containers.USERS / _FIRST_BOOT))


def _read_mounts(process: Path) -> dict[Path, _Mount]:
    """Returns the topmost mount at each place, as the process sees them."""
    mounts = {}
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        upper = re.search(r"\bupperdir=([^,]*)", fields[-1])
        fs_type, writable = fields[fields.index("-") + 1], fields[5].startswith("rw")
        mount = _Mount(Path(point), fs_type, writable, upper[1] if upper else "")
        mounts[mount.point] = mount
    return mounts


@dataclass
class _Walk:
    top: Path
    users: Users
    mount_points: Collection[Path]
    trash: Path | None = None  # users' folders are moved here, as deleting them may take long

    def reset_entries(self, folder: Entry, is_new: bool = False) -> None:
        """Resets a folder whose `live` and `original` are open."""
        is_open = is_new or self.users.may_have_replaced_entries(folder.live.stat())
        if folder.original and (is_new or folder.live.stat().st_uid in self.users.leaving):
            _copy_owner_and_mode(folder.original.stat(), folder.live)
        for name in _changed_names(folder):
            entry = folder.child(name)
            if entry.path not in self.mount_points:
                with suppress(FileNotFoundError):  # a daemon or another job has just removed it
                    self._reset(entry, is_open)

    def _reset_folder(self, folder: Entry, is_new: bool = False) -> None:
        with ExitStack() as stack:
            live, original = stack.enter_context(self._enter(folder.live)), None
            if folder.original and _is_folder(_status(folder.original)):
                original = stack.enter_context(open_folder(folder.original))
            self.reset_entries(Entry(folder.path, live, original, folder.changes), is_new)

    def _reset(self, entry: Entry, in_open_folder: bool) -> None:
        live, original = _status(entry.live), _status(entry.original)
        if _is_roots_alone(live):
            return
        if _is_folder(live) and (_is_folder(original) or self._holds_a_mount(entry.path)):
            self._reset_folder(entry)
        elif self._is_leftover(live, original, in_open_folder):
            if live:
                self._remove(entry.live, live)
            if original:
                self._restore(entry, original)
        elif _is_folder(live):
            self._reset_folder(entry)

    def _is_leftover(
        self, live: os.stat_result | None, original: os.stat_result | None, in_open_folder: bool
    ) -> bool:
        """Returns whether a leaving user may have made, changed or removed an entry."""
        if live and live.st_uid in self.users.leaving:
            return True
        if live and stat.S_ISREG(live.st_mode) and self.users.may_have_written(live):
            return bool(original) or live.st_uid not in self.users.staying
        return original is not None and (in_open_folder or original.st_uid in self.users.leaving)

    def _holds_a_mount(self, path: Path) -> bool:
        return any(path in point.parents for point in self.mount_points)

    def _remove(self, path: Path, status: os.stat_result) -> None:
        if not _is_folder(status):
            path.unlink()
            return
        self.trash = self.trash or Path(tempfile.mkdtemp(prefix=".slurm-tpu-", dir=self.top))
        with self._enter(self.trash) as trash:
            path.rename(trash / str(status.st_ino))

    def _restore(self, entry: Entry, original: os.stat_result) -> None:
        assert entry.original
        if _is_folder(original):
            entry.live.mkdir(mode=0o700)
            self._reset_folder(entry, is_new=True)
        elif stat.S_ISLNK(original.st_mode):
            entry.live.symlink_to(os.readlink(entry.original))
            os.lchown(entry.live, original.st_uid, original.st_gid)
        elif stat.S_ISREG(original.st_mode):
            with entry.original.open("rb") as source, entry.live.open("xb") as copy:
                shutil.copyfileobj(source, copy)
                copy.flush()
                _copy_owner_and_mode(original, copy.fileno())
                os.utime(copy.fileno(), ns=(original.st_atime_ns, original.st_mtime_ns))

    @contextmanager
    def _enter(self, folder: Path) -> Iterator[Path]:
        """Opens a folder, unless a job that shares the host has just moved a mount there."""
        with open_folder(folder) as opened:
            if _mount_id(opened) != _mount_id(self.top):
                raise BootError(f"a mount has moved to a folder named {folder.name}")
            yield opened


def _changed_names(folder: Entry) -> list[str]:
    present = set(os.listdir(folder.live))
    missing = set(os.listdir(folder.original)) - present if folder.original else set()
    if folder.changes and _is_folder(_status(folder.changes)):
        present &= set(os.listdir(folder.changes))
    return sorted(present | missing)


def _delete_soon(trash: Path) -> None:
    """Deletes a folder that only root can enter. The next job does not wait for a large one."""
    command = ("rm", "-rf", "--one-file-system", "--", trash.name)
    deletion = Thread(target=subprocess.Popen(command, cwd=trash.parent).wait)
    deletion.start()
    deletion.join(_DELETE_WAIT)


def _descend(stack: ExitStack, root: Path, path: Path) -> Path | None:
    """Opens the folder at `path` below `root`, if there is one that no link leads to."""
    folder = stack.enter_context(open_folder(root, follow=True))
    for name in path.parts[1:]:
        if not _is_folder(_status(folder / name)):
            return None
        folder = stack.enter_context(open_folder(folder / name))
    return folder


def _mount_id(opened: Path) -> list[str]:
    return re.findall(r"mnt_id:\s*(\d+)", Path("/proc/self/fdinfo", opened.name).read_text())


def _status(path: Path | None) -> os.stat_result | None:
    try:
        return path.lstat() if path else None
    except FileNotFoundError:
        return None


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def _is_roots_alone(status: os.stat_result | None) -> bool:
    """Returns whether the entry is a folder that only root can enter, such as old trash."""
    return status is not None and (status.st_uid, status.st_mode) == (0, stat.S_IFDIR | 0o700)


def _copy_owner_and_mode(original: os.stat_result, target: Path | int) -> None:
    os.chown(target, original.st_uid, original.st_gid)
    os.chmod(target, stat.S_IMODE(original.st_mode))
