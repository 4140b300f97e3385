"""A copy of the last valid config, so that a typo cannot keep TPUs from being released."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from slurm_tpu.config.load import load_for_releasing
from slurm_tpu.config.model import Config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.state.folder import PRIVATE, Folder

FILE = "last-valid-config.yaml"


def remember(folder: Folder, content: bytes) -> None:
    """Failing to is no reason to stop: the cache reports an unwritable folder."""
    with suppress(OSError):
        path = folder.path / FILE
        if not path.exists() or path.read_bytes() != content:
            folder.replace(FILE, content, PRIVATE)


def recall(state_dirs: Iterable[str]) -> Config | None:
    """Returns the newest of the copies in those folders, as an edit may have moved state_dir."""
    copies = filter(os.path.exists, (Path(folder, FILE) for folder in state_dirs))
    try:
        newest = max(copies, key=os.path.getmtime, default=None)
        return load_for_releasing(newest) if newest else None
    except (ConfigError, OSError):
        return None
