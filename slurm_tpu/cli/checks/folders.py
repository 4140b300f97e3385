"""Can resume and suspend, which run as the Slurm user, read the config and keep their state?"""

import fcntl
import os
import pwd
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from slurm_tpu import words
from slurm_tpu.cli.checks.findings import Finding, error, ok, warning
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.config.model import Config
from slurm_tpu.state import cache, claims, event_files, logs
from slurm_tpu.state.folder import PRIVATE, Folder, StateError

_WRITTEN_IN_PLACE = (cache.LOCK, claims.FILE, event_files.FILE, event_files.APPEND_LOCK, logs.FILE)


def check_folders(config: Config, config_path: Path, slurm_user: str) -> list[Finding]:
    try:
        account = pwd.getpwnam(slurm_user)
    except KeyError:
        fix = "run check on the controller"
        return [warning("folders", f"not checked: there is no user {slurm_user} here", fix)]
    if os.geteuid() not in (0, account.pw_uid):
        fix = f"run check as {slurm_user} or root"
        return [warning("folders", f"not checked: you cannot act as {slurm_user}", fix)]
    with _acting_as(account):
        return [
            *_readable(config_path, slurm_user),
            _writable("state_dir", Path(config.state_dir), slurm_user),
            *_state(Path(config.state_dir)),
            _writable("log_dir", Path(config.log_dir), slurm_user),
            *_private("state_dir", config.state_dir),
            *_private("log_dir", config.log_dir),
        ]


@contextmanager
def _acting_as(account: pwd.struct_passwd) -> Iterator[None]:
    with ExitStack() as undo:
        if os.geteuid() != account.pw_uid:
            undo.callback(os.setgroups, os.getgroups())
            undo.callback(os.setegid, os.getegid())
            undo.callback(os.seteuid, os.geteuid())
            os.initgroups(account.pw_name, account.pw_gid)
            os.setegid(account.pw_gid)
            os.seteuid(account.pw_uid)
        yield


def _readable(path: Path, user: str) -> Iterator[Finding]:
    if not os.access(path, os.R_OK, effective_ids=True):
        fix = "it holds no secret: make it, and the folders above it, readable by all"
        yield error("config", f"{user} cannot read {path}", fix)


def _writable(key: str, folder: Path, user: str) -> Finding:
    """Check that `user` can write in the folder or, if it is missing, could create it."""
    quoted = shlex.quote(str(folder))
    try:
        with tempfile.NamedTemporaryFile(dir=_nearest(folder), prefix=".check-") as probe:
            os.write(probe.fileno(), b"check")
            os.fsync(probe.fileno())
    except OSError as failure:
        message = f"{user} cannot write in {folder}: {failure.strerror}"
        return error(key, message, f"install -d -o {user} {quoted}")
    locked_out = [
        name
        for name in _WRITTEN_IN_PLACE
        if os.path.exists(folder / name)
        and not os.access(folder / name, os.W_OK, effective_ids=True)
    ]
    if locked_out:
        message = f"{user} cannot write {', '.join(locked_out)} in {folder}"
        return error(key, message, f"chown {user} those files")
    return ok(key, f"{user} can write in {folder}")


def _private(key: str, folder: str) -> Iterator[Finding]:
    wrong = shared_folder(folder).wrong_modes()
    if exposed := [name for name, mode in wrong.items() if mode == PRIVATE]:
        message = f"despite PrivateData, others can read {words.first_of(exposed)} in {folder}"
        yield error(key, message, "run `slurm-tpu reconcile` as root, which makes them private")


def _state(folder: Path) -> Iterator[Finding]:
    if not os.access(_nearest(folder), os.W_OK | os.X_OK, effective_ids=True):
        return
    try:
        cache.Cache(Folder(folder)).read(time.time())
        exclusive = _locks_exclude(_nearest(folder))
    except (StateError, OSError) as failure:
        yield error("state_dir", str(failure))
        return
    if not exclusive:
        message = f"locks in {folder} do not exclude each other"
        yield error("state_dir", message, "use a local disk, or NFS with locking")


def _locks_exclude(folder: Path) -> bool:
    """Whether both kinds of lock work here: claims use one, and the cache another."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".check-") as scratch:
        return _claims_exclude(Folder(Path(scratch))) and _flocks_exclude(Path(scratch, "lock"))


def _claims_exclude(folder: Folder) -> bool:
    with closing(claims.Claims(folder)) as first, closing(claims.Claims(folder)) as second:
        return bool(first.take(["slice"])) and not second.take(["slice"])


def _flocks_exclude(path: Path) -> bool:
    with path.open("w") as first, path.open("w") as second:
        fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))
