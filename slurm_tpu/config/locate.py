"""Where the config is."""

import os
from pathlib import Path

FILE_NAME = "slurm-tpu.yaml"
DEFAULT_PATH = Path("/etc/slurm") / FILE_NAME


def find_config(explicit: str | None) -> Path:
    """The config's path. One asked for by name is returned even if missing, never another."""
    named = explicit or os.environ.get("SLURM_TPU_CONFIG")
    if named:
        return Path(named).absolute()
    slurm_conf = os.environ.get("SLURM_CONF")
    if not slurm_conf:
        return DEFAULT_PATH
    beside = Path(slurm_conf).absolute().parent / FILE_NAME
    return DEFAULT_PATH if _is_missing(beside) and not _is_missing(DEFAULT_PATH) else beside


def _is_missing(path: Path) -> bool:
    """Whether the file is known not to exist. One that we may not look at counts as there."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
