"""Undoing what users did to the files of one mount of a running container.

This runs as the host's root, among names that users chose. So it looks up one name at a time in
a folder that it holds open, follows no link, and enters no other mount.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Collection, Iterator

from slurm_tpu.worker.system import BootError

DELETE_WAIT = 2  # seconds


@dataclass(frozen=True)
class Users:
    leaving: frozenset[int]  # uids whose files go; never root's
    staying: frozenset[int]  # the next job's, and those of jobs that share the host with it

    def may_have_written(self, entry: os.stat_result) -> bool:
        """Returns whether a leaving user could write to it. They may be in any group but root's."""
        for_others = stat.S_IWOTH | (stat.S_IWGRP if entry.st_gid else 0)
        return bool(entry.st_mode & for_others) or entry.st_uid in self.leaving

    def may_have_replaced_entries(self, folder: os.stat_result) -> bool:
        """Returns whether a leaving user could remove or rename what others own in the folder."""
        if folder.st_mode & stat.S_ISVTX:
            return folder.st_uid in self.leaving
        return self.may_have_written(folder)


@dataclass(frozen=True)
class Entry:
    """One name in the container, and the same name in a new container of its image."""

    path: Path  # as jobs see it
    live: Path
    original: Path | None  # None where the image lacks the folder above
    changes: Path | None  # in the overlay's upper layer, which spares a walk of the whole image

    def child(self, name: str) -> Entry:
        original = self.original / name if self.original else None
        changes = self.changes / name if self.changes else None
        return Entry(self.path / name, self.live / name, original, changes)


def reset(top: Entry, users: Users, mount_points: Collection[Path]) -> None:
    """Removes the leaving users' files from one mount, and puts back the image's that they changed.

    The `live` and `original` of `top` are the containers' roots, and its `path` is the mount's.
    """
    with ExitStack() as stack:
        live = _descend(stack, top.live, top.path)
        if live is None:  # it is one file, as where Docker masks a part of /proc
            return
        original = top.original and _descend(stack, top.original, top.path)
        walk = _Walk(live, users, mount_points)
        walk.reset_entries(Entry(top.path, live, original, top.changes))
        if walk.trash:
            _delete_soon(walk.trash)


@dataclass
class _Walk:
    top: Path
    users: Users
    mount_points: Collection[Path]
    trash: Path | None = None  # where users' folders go at once, as they may take long to delete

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
                original = stack.enter_context(_opened(folder.original))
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
        with _opened(folder) as opened:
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
    deletion.join(DELETE_WAIT)


def _descend(stack: ExitStack, root: Path, path: Path) -> Path | None:
    """Opens the folder at `path` below `root`, if there is one that no link leads to."""
    folder = stack.enter_context(_opened(root, follow=True))
    for name in path.parts[1:]:
        if not _is_folder(_status(folder / name)):
            return None
        folder = stack.enter_context(_opened(folder / name))
    return folder


@contextmanager
def _opened(folder: Path, follow: bool = False) -> Iterator[Path]:
    """Gives a path that stays this very folder, whatever is renamed meanwhile."""
    number = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW))
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{number}")
    finally:
        os.close(number)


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
    """Returns whether it is a folder that no job can enter, such as an earlier reset's trash."""
    return status is not None and (status.st_uid, status.st_mode) == (0, stat.S_IFDIR | 0o700)


def _copy_owner_and_mode(original: os.stat_result, target: Path | int) -> None:
    os.chown(target, original.st_uid, original.st_gid)
    os.chmod(target, stat.S_IMODE(original.st_mode))
