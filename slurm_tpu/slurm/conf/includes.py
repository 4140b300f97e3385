"""The files that the site's configuration includes, and that slurmctld does not send to workers.

It sends only those included by a bare name. We bring the rest to hosts, without their secrets.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_tpu.core.values.site import Access, Include
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.conf.syntax import MAX_FILES, read_text

# From this version on, a relative Include starts beside slurm.conf, not beside its own file.
_RELATIVE_TO_TOP = (23, 2)
# Before this version, slurmctld sends even a bare Include only if it has read that file itself.
_FOLLOWS_EVERY_FILE = (23, 11)
_READ_BY_SLURMCTLD = ("slurm.conf", "topology.conf")
# Not plugstack.conf, whose includes name plugins that only the site's own nodes have.
_READ_BY_SLURMD = (
    *("acct_gather.conf", "cgroup.conf", "gres.conf", "helpers.conf"),
    *("job_container.conf", "mpi.conf", "oci.conf"),
)

_INCLUDE = re.compile(r"^[ \t]*include[ \t]+([^\s#]+)", re.IGNORECASE | re.MULTILINE)
_ESCAPE_OR_COMMENT = re.compile(r"(\\.)|#.*")
_ESCAPE_OR_CONTINUATION = re.compile(r"\\[ \t]*\n|(\\.)")
_PAIR = re.compile(r'([\w.]+)[ \t]*[-*+/]?=[ \t]*(?:"[^"\n]*"|\S*)')
# Only the controller uses JobComp's keys, several of which may hold a login.
_SECRET_KEY = re.compile(r"pass|secret|token|^jobcomp", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]*@")


class Includes(NamedTuple):
    found: tuple[Include, ...]
    unread: tuple[str, ...]  # the image or a mount may have these


def unsent_includes(slurm_conf: Path, cluster_name: str, version: tuple[int, int]) -> Includes:
    """Returns the included files that workers need and slurmctld does not send."""
    search = _Search(slurm_conf.parent, cluster_name, version)
    for name in (*_READ_BY_SLURMCTLD, *_READ_BY_SLURMD):
        sends_bare = name in _READ_BY_SLURMCTLD or version >= _FOLLOWS_EVERY_FILE
        if name == "slurm.conf":
            search.follow(slurm_conf.name, sends_bare, sent=True)
        elif os.path.lexists(slurm_conf.parent / name):
            search.follow(name, sends_bare, sent=True)
    return Includes(tuple(search.found), tuple(search.unread))


def private_access(path: Path) -> Access | None:
    """Returns the file's owner and mode, unless every user can read it. Raises OSError."""
    real = Path(os.path.realpath(path))
    status = real.stat()
    folders = (*path.parents, *real.parents)
    if status.st_mode & stat.S_IROTH and all(f.stat().st_mode & stat.S_IXOTH for f in folders):
        return None
    return Access(status.st_mode & 0o777, status.st_uid, status.st_gid)


def without_secrets(text: str) -> str:
    """The text without secrets, and without comments, as nobody can tell what those hold."""
    text = _ESCAPE_OR_CONTINUATION.sub(r"\1", _ESCAPE_OR_COMMENT.sub(r"\1", text))
    text = _PAIR.sub(lambda pair: "" if _SECRET_KEY.search(pair[1]) else pair[0], text)
    lines = (line.strip() for line in _URL_LOGIN.sub("", text).split("\n"))
    return "\n".join(filter(None, lines)) + "\n"  # every srun would remark on an empty file


class _Search:
    """Collects unsent includes, by the path a worker needs: absolute, or relative to slurm.conf."""

    def __init__(self, folder: Path, cluster_name: str, version: tuple[int, int]) -> None:
        self.found: list[Include] = []
        self.unread: list[str] = []
        self._folder = folder
        self._cluster_name = cluster_name.lower()
        self._version = version
        self._seen: set[str] = set()

    def follow(self, path: str, sends_bare: bool, sent: bool) -> None:
        if path in self._seen or len(self._seen) >= MAX_FILES:
            return
        self._seen.add(path)
        try:
            text, private = read_text(self._folder / path), private_access(self._folder / path)
        except (UsageError, OSError):
            self.unread.append(path)
            return
        if not sent:
            content = without_secrets(text).encode(errors="surrogateescape")
            self.found.append(Include(path, content, private))
        for included in self._included_by(path, text):
            self.follow(included, sends_bare, sent=sends_bare and "/" not in included)

    def _included_by(self, path: str, text: str) -> Iterator[str]:
        start = "" if self._version >= _RELATIVE_TO_TOP else os.path.dirname(path)
        for name in _INCLUDE.findall(text):
            yield os.path.join(start, name.replace("%c", self._cluster_name))
