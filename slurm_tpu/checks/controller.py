"""Checks the controller: Slurm's configuration, our folders, the key and the reconciler."""

import fcntl
import ipaddress
import os
import pwd
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from slurm_tpu import words
from slurm_tpu.checks import audit
from slurm_tpu.checks.finding import Finding, Level, error, ok, warning
from slurm_tpu.checks.key import check_key
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.site import Site
from slurm_tpu.errors import Error
from slurm_tpu.slurm.client import Live, SlurmClient, read_live
from slurm_tpu.slurm.identity import Controllers
from slurm_tpu.slurm.site_conf import SiteConf, find_slurm_conf
from slurm_tpu.state import cache, event_log, logs
from slurm_tpu.state.files import Heartbeat
from slurm_tpu.state.folder import PRIVATE, Folder, StateError

_WRITTEN_IN_PLACE = (
    cache.LOCK,
    "driver.lock",
    "driver.holder",
    event_log.FILE,
    event_log.APPEND_LOCK,
    logs.FILE,
)
_MOUNTS = Path("/proc/self/mounts")
_SHARED_FILE_SYSTEMS = (
    "nfs",
    "nfs4",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "gfs2",
    "ocfs2",
    "wekafs",
)
_LOCAL_LOCKS = re.compile(r"nolock|noflock|localflock|local_lock=(all|flock|posix)")
_SHARE_STATE_DIR = (
    "put state_dir on storage that both controllers mount with locking, as StateSaveLocation is"
)


class _Mount(Struct, frozen=True):
    point: Path
    fs_type: str
    options: tuple[str, ...]


def check_controller(
    config: Config, config_path: Path, open_folder: Callable[[str], Folder]
) -> Generator[Finding, None, Site | None]:
    """Yields the findings, and then returns the site's identity if slurmctld has answered.

    `open_folder` returns one of our folders with the owner and the privacy that the site asks for.
    """
    settings, site = yield from _slurm(config)
    user = (settings.get("SlurmUser") or "root").partition("(")[0] if settings else "slurm"
    yield from check_folders(config, config_path, user, open_folder)
    if site:
        yield from check_addresses(site)
        yield from check_key(config, site)
    controllers = Controllers(settings).names if settings else []
    if len(controllers) > 1 or len(config.slurm.controller) > 1:
        saved_in = settings.get("StateSaveLocation") if settings else None
        yield check_sharing(config.state_dir, saved_in, _MOUNTS.read_text(errors="replace"))
    yield check_reconciler(config, time.time())
    return site


def check_reconciler(config: Config, now: float) -> Finding:
    heartbeat = Heartbeat(Folder(Path(config.state_dir)))
    last = heartbeat.last()
    if last is not None and heartbeat.lately(now):
        return ok("reconciler", f"its last pass was {abs(now - last):.0f} s ago")
    when = "none has run" if last is None else f"its last pass was {(now - last) / 60:.0f} min ago"
    return warning(
        "reconciler",
        f"{when}; without it, static nodes stay down, and lost or leaked TPUs go unnoticed",
        "run `sudo slurm-tpu install`, which starts it as a service",
    )


def check_addresses(site: Site) -> Iterator[Finding]:
    """Checks that slurm.conf names each controller in a way that another machine can use."""
    fix = "write SlurmctldHost=NAME(ADDRESS), with an address that TPU hosts can reach"
    for each in site.controllers:
        if _is_loopback(each.name):
            yield error(
                "slurm", f"hosts would look for slurmctld on themselves, at {each.name}", fix
            )


def check_folders(
    config: Config, config_path: Path, slurm_user: str, open_folder: Callable[[str], Folder]
) -> list[Finding]:
    """Checks, as SlurmUser, that resume and suspend can read the config and keep their state."""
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
            *_cache_and_locks(Path(config.state_dir)),
            _writable("log_dir", Path(config.log_dir), slurm_user),
            *_private("state_dir", open_folder(config.state_dir)),
            *_private("log_dir", open_folder(config.log_dir)),
        ]


def check_sharing(state_dir: str, state_save_location: str | None, mounts: str) -> Finding:
    """Checks that a backup controller would share `state_dir` and its locks.

    Slurm itself needs StateSaveLocation to be shared, so its file system counts as shared.
    """
    mount = _mount_of(state_dir, mounts)
    local_locks = [option for option in mount.options if _LOCAL_LOCKS.fullmatch(option)]
    if local_locks or mount.fs_type == "fuse.gcsfuse":
        how = ",".join(local_locks) or mount.fs_type
        message = f"{mount.point} is mounted {how}, so the backup controller cannot see its locks"
        return error("state_dir", message, _SHARE_STATE_DIR)
    beside_slurms = state_save_location and mount == _mount_of(state_save_location, mounts)
    if mount.fs_type in _SHARED_FILE_SYSTEMS or (beside_slurms and mount.point != Path("/")):
        return ok("state_dir", f"it is on {mount.point}; the backup controller must mount that too")
    message = f"there is a backup controller, but {state_dir} is on a local {mount.fs_type} disk"
    return error("state_dir", message, _SHARE_STATE_DIR)


def _slurm(config: Config) -> Generator[Finding, None, tuple[SiteConf | None, Site | None]]:
    """Yields the findings about Slurm, and then returns its settings and the site's identity.

    The settings are the running slurmctld's, or else those in its files.
    """
    slurm_conf = find_slurm_conf()
    try:
        # Without a slurm.conf, scontrol would spend a minute looking for one in DNS.
        installation = audit.read_installation(slurm_conf)
    except Error as failure:
        yield error("slurm", str(failure), "run check on the controller, or set SLURM_CONF")
        return None, None
    live: Live | None = None
    site: Site | None = None
    try:
        live = read_live(config.slurm.bin_dir, slurm_conf)
        site = SlurmClient(config.slurm.bin_dir).site()
    except Error as failure:
        yield error("slurm", str(failure), "fix what Slurm reports, or start slurmctld")
    findings = audit.audit(config, installation, live)
    settings = live.settings if live else installation.files.conf
    findings += _ports(config, settings)
    if live and all(finding.level is Level.NOTE for finding in findings):
        yield ok("slurm", "the running configuration matches the config")
    yield from findings
    return settings, site


def _ports(config: Config, settings: SiteConf) -> Iterator[Finding]:
    listening = settings.get("SlurmctldPort") or "6817"
    first, _, last = listening.partition("-")
    if not (first + last).isdecimal():
        return
    for controller in config.slurm.controller:
        if not int(first) <= int(controller.rpartition(":")[2]) <= int(last or first):
            message = f"workers will dial {controller}, but SlurmctldPort is {listening}"
            yield warning("slurm", message, "remove slurm.controller, unless the port is forwarded")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().partition(".")[0] == "localhost"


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
    """Checks that `user` can write in the folder or, if it is missing, could create it."""
    quoted = shlex.quote(str(folder))
    try:
        with tempfile.NamedTemporaryFile(dir=_nearest_existing(folder), prefix=".check-") as probe:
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


def _private(key: str, folder: Folder) -> Iterator[Finding]:
    wrong = folder.wrong_modes()
    if exposed := [name for name, mode in wrong.items() if mode == PRIVATE]:
        message = f"despite PrivateData, others can read {words.first_of(exposed)} in {folder.path}"
        yield error(key, message, "run `slurm-tpu reconcile` as root, which makes them private")


def _cache_and_locks(folder: Path) -> Iterator[Finding]:
    if not os.access(_nearest_existing(folder), os.W_OK | os.X_OK, effective_ids=True):
        return
    try:
        cache.Cache(Folder(folder)).read(time.time())
        exclusive = _locks_exclude(_nearest_existing(folder))
    except (StateError, OSError) as failure:
        yield error("state_dir", str(failure))
        return
    if not exclusive:
        message = f"locks in {folder} do not exclude each other"
        yield error("state_dir", message, "use a local disk, or NFS with locking")


def _locks_exclude(folder: Path) -> bool:
    """Returns whether a lock in the folder keeps a second holder out."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".check-") as scratch:
        return _flocks_exclude(Path(scratch, "lock"))


def _flocks_exclude(path: Path) -> bool:
    with path.open("w") as first, path.open("w") as second:
        fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _mount_of(path: str, mounts: str) -> _Mount:
    real = Path(os.path.realpath(path))
    containing = [
        mount
        for mount in map(_parse_mount, mounts.splitlines())
        if real.is_relative_to(mount.point)
    ]
    # Of two mounts at one point, the later hides the earlier.
    unknown = _Mount(Path("/"), "unknown", ())
    return max(reversed(containing), key=lambda mount: len(mount.point.parts), default=unknown)


def _parse_mount(line: str) -> _Mount:
    _, point, fs_type, options, *_ = line.split(" ")
    unescaped = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
    return _Mount(Path(unescaped), fs_type, tuple(options.split(",")))
