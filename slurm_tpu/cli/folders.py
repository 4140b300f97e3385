"""Where state, logs and Slurm's commands are, found without a valid config."""

import os
import pwd
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from slurm_tpu.config.model import DEFAULT_LOG_DIR, DEFAULT_STATE_DIR, SlurmSettings
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.conf.rendered import Rendered
from slurm_tpu.slurm.conf.site_conf import find_slurm_conf, read_site_conf
from slurm_tpu.state.folder import Folder, Owner

_PEEK = 1 << 20


@dataclass(frozen=True)
class Folders:
    state_dir: str
    log_dir: str
    bin_dir: str


def guess_folders(config_path: Path, rendered: Rendered | None) -> Folders:
    """From the config's raw text, else from what `render` noted, else the defaults."""
    try:
        with config_path.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_PEEK)
    except OSError:
        text = ""
    return Folders(
        _peek(text, "state_dir") or (rendered.state_dir if rendered else DEFAULT_STATE_DIR),
        _peek(text, "log_dir") or (rendered.log_dir if rendered else DEFAULT_LOG_DIR),
        _peek(text, "bin_dir")
        or (rendered.bin_dir if rendered else SlurmSettings(controller=()).bin_dir),
    )


def shared_folder(path: str) -> Folder:
    return Folder(Path(path), _slurm_user() if os.geteuid() == 0 else None)


def _peek(text: str, key: str) -> str | None:
    pattern = rf"""^[^#\n]*?\b{key}["']?\s*:\s*(?:"(/[^"\n]*)"|'(/[^'\n]*)'|(/[^\n#,}}]*))"""
    match = re.search(pattern, text, re.MULTILINE)
    return match[match.lastindex or 0].strip() if match else None


@cache
def _slurm_user() -> Owner | None:
    try:
        name = read_site_conf(find_slurm_conf()).get("SlurmUser") or "root"
    except UsageError:
        name = "slurm"
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        return None
    return account.pw_uid, account.pw_gid
