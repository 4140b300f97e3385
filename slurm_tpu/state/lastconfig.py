"""A copy of the last valid config, so that a typo cannot keep TPUs from being released."""

from contextlib import suppress
from pathlib import Path

from slurm_tpu.config.load import load_config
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


def recall(state_dir: Path) -> Config | None:
    try:
        return load_config(state_dir / FILE)
    except ConfigError:
        return None
