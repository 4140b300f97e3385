"""Edits of whole files, which root can show, make and undo in folders that SlurmUser may own."""

import difflib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, structs

from slurm_tpu.errors import Error
from slurm_tpu.state.folder import Owner
from slurm_tpu.words import printable_line

_MOST_LINKS = 40  # in one path, as Linux allows
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class File(Struct, frozen=True):
    content: bytes
    mode: int = 0o644
    owner: Owner = (0, 0)

    @property
    def text(self) -> str:
        """The content with its line ends, any BOM and any bytes that are not UTF-8."""
        return self.content.decode(errors="surrogateescape")


class Edit(Struct, frozen=True):
    """A change to one file. None stands for no file."""

    path: str  # with no symbolic link in it
    before: File | None
    after: File | None

    @property
    def inverse(self) -> "Edit":
        return Edit(self.path, self.after, self.before)

    @property
    def verb(self) -> str:
        if self.after is None:
            return "remove"
        return "edit" if self.before else "write"

    def diff(self) -> Iterator[str]:
        """Yields the lines of a unified diff, without its header."""
        old, new = (file.text.splitlines() if file else [] for file in (self.before, self.after))
        for line in list(difflib.unified_diff(old, new, lineterm=""))[2:]:
            yield printable_line(line)

    def is_due(self) -> bool:
        """Returns whether the file is as this edit expects to find it."""
        return _content(read(Path(self.path))) == _content(self.before)

    def make(self) -> None:
        """Replaces the file in one step. Raises Error if someone else has changed it meanwhile."""
        if not self.is_due():
            raise Error(f"{self.path} has just been changed by someone else; run this again")
        path = Path(self.path)
        try:
            with _opened(path.parent) as folder:
                if self.after is None:
                    os.unlink(path.name, dir_fd=folder)
                else:
                    _replace(folder, path.name, self.after)
                os.fsync(folder)
        except OSError as error:
            raise Error(f"cannot {self.verb} {path}: {error.strerror}") from None


def to_text(path: Path, text: str | None, mode: int | None = None) -> list[Edit]:
    """Returns the edit that gives a file this text, or none if it has it. None removes the file.

    A symbolic link stays, and its target is edited. The file keeps its owner, and any mode bits.
    """
    real = resolve(path)
    before = read(real)
    after = None
    if text is not None:
        like = before or File(b"", owner=(os.geteuid(), os.getegid()))
        content = text.encode(errors="surrogateescape")
        after = structs.replace(like, content=content, mode=like.mode | (mode or 0))
    return [] if before == after else [Edit(str(real), before, after)]


def text_of(path: Path) -> str | None:
    """Returns a file's text exactly as it is saved, or None if there is no such file."""
    file = read(resolve(path))
    return file.text if file else None


def read(real: Path) -> File | None:
    """Reads a file whose path has no symbolic link. Returns None if it is missing."""
    try:
        with _opened(real.parent) as folder:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(real.name, flags, dir_fd=folder), "rb") as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise Error(f"cannot edit {real}, as it is not a regular file")
                owner = status.st_uid, status.st_gid
                return File(file.read(), stat.S_IMODE(status.st_mode), owner)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Error(f"cannot read {real}: {error.strerror}") from None


def resolve(path: Path) -> Path:
    """Returns the path without its symbolic links.

    Another user's link must lead to something of that user's, or it would let them aim root's
    writes at any file.
    """
    real, parts = Path("/"), list(path.absolute().parts)
    links: list[Path] = []
    while parts:
        step = Path(os.path.normpath(real / parts.pop(0)))
        if not os.path.islink(step):
            real = step
            continue
        if len(links) == _MOST_LINKS:
            raise Error(f"cannot read {path}: {os.strerror(errno.ELOOP)}")
        links.append(step)
        parts[:0] = step.readlink().parts
    owner = next(each for each in (real, *real.parents) if os.path.exists(each)).stat().st_uid
    for link in links:
        if link.lstat().st_uid not in (0, os.geteuid(), owner):
            raise Error(
                f"the link {link} is not root's, and leads to {real}, which its owner does not "
                f"own. If that is right, run `chown -h root {link}`"
            )
    return real


def make_folder(path: Path, owner: Owner) -> None:
    """Makes a missing folder for `owner`, and any missing parents for this user."""
    real = resolve(path)
    try:
        for folder in (*reversed(real.parents), real):
            if not folder.exists():
                with _opened(folder.parent) as parent:
                    os.mkdir(folder.name, 0o700, dir_fd=parent)
                with _opened(folder) as made:
                    os.fchmod(made, 0o755)  # whatever root's umask
                    if folder == real:
                        os.fchown(made, *owner)
    except OSError as error:
        raise Error(f"cannot make the folder {path}: {error.strerror}") from None


def _content(file: File | None) -> bytes | None:
    return file.content if file else None


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Opens a folder one level at a time, and fails if a link has since been put in its path."""
    descriptor = os.open("/", os.O_PATH)
    try:
        for name in folder.parts[1:]:
            inner = os.open(name, os.O_PATH | _FOLDER, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        readable = os.open(".", _FOLDER, dir_fd=descriptor)
    finally:
        os.close(descriptor)
    try:
        yield readable
    finally:
        os.close(readable)


def _replace(folder: int, name: str, file: File) -> None:
    draft = f".{name}.{secrets.token_hex(4)}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(descriptor, "wb") as output:
            output.write(file.content)
            output.flush()
            os.fchown(descriptor, *file.owner)
            _copy_attributes(f"/proc/self/fd/{folder}/{name}", descriptor)
            os.fchmod(descriptor, file.mode)
            os.fsync(descriptor)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


def _copy_attributes(source: str, descriptor: int) -> None:
    """Copies the ACL and the SELinux label, by which slurmctld may have its right to read."""
    for name in ("system.posix_acl_access", "security.selinux"):
        with suppress(OSError):  # there is no such file yet, or it has no such attribute
            os.setxattr(descriptor, name, os.getxattr(source, name, follow_symlinks=False))
