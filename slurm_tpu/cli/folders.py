"""Finds our folders even without a valid config, and keeps them as private as Slurm is."""

import os
import pwd
import time
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from slurm_tpu.config.document import ConfigError, ProblemList, parse_document, read_file
from slurm_tpu.config.model import DEFAULT_LOG_DIR, DEFAULT_STATE_DIR, Config, SlurmSettings
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm.site_conf import Rendered, SiteConf, find_slurm_conf, read_site_conf
from slurm_tpu.state.folder import Folder, Owner, Privacy

# Slurm searches the value of PrivateData for these, so `job` means the same as `jobs`.
_HIDE_JOBS, _HIDE_NODES = ("all", "job"), ("all", "node")
_HIDE_THE_PAST = (*_HIDE_JOBS, *_HIDE_NODES, "account", "event", "usage", "user")
# Seconds after which slurm.conf is read again anyway, as a file that it includes may have changed.
_REREAD_AFTER = 10


def site_privacy() -> Privacy:
    """Returns what slurm.conf, and a slurmdbd.conf beside it, hide."""
    path = find_slurm_conf()
    try:
        edited_at = path.stat().st_mtime_ns
    except OSError:
        edited_at = 0
    return _recent_privacy(path, edited_at, time.monotonic() // _REREAD_AFTER)


@dataclass(frozen=True)
class Folders:
    state_dir: str
    log_dir: str
    bin_dir: str


def guess_folders(config_path: Path, rendered: Rendered | None) -> Folders:
    """Returns the folders that `render` noted, else those in the config, else the defaults."""
    if rendered:
        return Folders(rendered.state_dir, rendered.log_dir, rendered.bin_dir)
    return Folders(
        written_folder(config_path, "state_dir") or DEFAULT_STATE_DIR,
        written_folder(config_path, "log_dir") or DEFAULT_LOG_DIR,
        written_folder(config_path, "slurm", "bin_dir") or SlurmSettings().bin_dir,
    )


def written_folder(config_path: Path, *keys: str) -> str | None:
    """Returns the absolute path under those keys of a config that need only be valid YAML."""
    try:
        value = parse_document(read_file(config_path), ProblemList(str(config_path))).value
    except ConfigError:
        return None
    for key in keys:
        value = value[key].value if isinstance(value, dict) and key in value else None
    is_path = isinstance(value, str) and value.startswith("/") and value.strip().isprintable()
    return str(value).strip() if is_path else None


def shared_folder(path: str) -> Folder:
    """Returns the folder at that path, with files that SlurmUser owns and PrivateData hides."""
    return Folder(Path(path), slurm_user() if os.geteuid() == 0 else None, site_privacy)


def is_admin() -> bool:
    """Returns whether this process is root's or SlurmUser's."""
    return os.geteuid() == 0 or os.geteuid() == (slurm_user() or (0, 0))[0]


def refuse_ordinary_user(hidden: bool | None) -> None:
    """Raises Error if Slurm hides from this user what the command would show.

    Slurm would answer with the user's own jobs alone, so other people's slices would look idle.
    """
    if hidden and not is_admin():
        raise Error(
            f"PrivateData in {find_slurm_conf()} hides what this would show;"
            " run it as root or SlurmUser"
        )


def follow_privacy(config: Config) -> list[str]:
    """Makes the files that exist as private as Slurm is now, and returns what went wrong."""
    folders = map(shared_folder, dict.fromkeys((config.state_dir, config.log_dir)))
    return [error for folder in folders for error in folder.correct_modes()]


@cache
def slurm_user(slurm_conf: Path | None = None) -> Owner | None:
    """Returns SlurmUser's uid and gid, or None if this machine has no such account."""
    try:
        name = read_site_conf(slurm_conf or find_slurm_conf()).get("SlurmUser") or "root"
    except UsageError:
        name = "slurm"
    try:
        account = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        return None
    return account.pw_uid, account.pw_gid


@lru_cache(maxsize=1)
def _recent_privacy(slurm_conf: Path, _edited_at: int, _period: float) -> Privacy:
    try:
        conf = read_site_conf(slurm_conf)
    except UsageError:
        return Privacy(jobs=None, nodes=None, past=None)
    past = _private_data_has(conf, _HIDE_THE_PAST) or _slurmdbd_hides_the_past(conf)
    return Privacy(_private_data_has(conf, _HIDE_JOBS), _private_data_has(conf, _HIDE_NODES), past)


def _slurmdbd_hides_the_past(conf: SiteConf) -> bool | None:
    path = conf.path.with_name("slurmdbd.conf")
    if conf.plugins("AccountingStorageType") != ["slurmdbd"] or not os.path.exists(path):
        return False
    try:
        return _private_data_has(read_site_conf(path), _HIDE_THE_PAST)
    except UsageError:
        return None


def _private_data_has(conf: SiteConf, words: tuple[str, ...]) -> bool:
    value = (conf.get("PrivateData") or "").lower()
    return any(word in value for word in words)
