"""The small files beside the cache: the heartbeat, the pauses and the last valid config."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.load import load_for_releasing
from slurm_tpu.config.model import PAUSE_PREFIX, POOL_CHIPS_FILE, Config
from slurm_tpu.state.folder import PRIVATE, Folder, StateError

HEARTBEAT = "heartbeat"
LAST_VALID_CONFIG = "last-valid-config.yaml"
_LATELY = 120


@dataclass(frozen=True)
class Heartbeat:
    """The time at which `slurm-tpu reconcile` last finished a pass."""

    folder: Folder

    def beat(self, now: float) -> None:
        try:
            self.folder.replace(HEARTBEAT, f"{now:.3f}\n".encode())
        except OSError as error:
            raise self.folder.error(HEARTBEAT, error) from error

    def last(self) -> float | None:
        try:
            return float((self.folder.path / HEARTBEAT).read_text())
        except (OSError, ValueError):
            return None

    def lately(self, now: float) -> bool:
        last = self.last()
        return last is not None and abs(now - last) < _LATELY


@dataclass(frozen=True)
class Pauses:
    """The nodesets that an admin has paused. Each has a file, so a pause outlasts the cache."""

    folder: Folder

    def read(self, config: Config) -> dict[str, str]:
        """Returns what each paused nodeset's jobs are told. Raises StateError."""
        texts = {}
        for name in (nodeset.name for nodeset in config.nodesets):
            path = f"{self.folder.path}/{PAUSE_PREFIX}{name}"
            try:
                with open(path, encoding="utf-8", errors="replace") as file:
                    texts[name] = file.read().strip()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise StateError(f"cannot read {path}: {error.strerror}") from error
        return texts

    def begin(self, nodeset: str, text: str) -> None:
        try:
            self.folder.replace(f"{PAUSE_PREFIX}{nodeset}", f"{text}\n".encode())
        except OSError as error:
            raise self.folder.error(f"{PAUSE_PREFIX}{nodeset}", error) from error

    def end(self, nodeset: str) -> None:
        try:
            (self.folder.path / f"{PAUSE_PREFIX}{nodeset}").unlink(missing_ok=True)
        except OSError as error:
            raise self.folder.error(f"{PAUSE_PREFIX}{nodeset}", error) from error


@dataclass(frozen=True)
class PoolChips:
    """Tells the submit guard, which cannot ask Slurm, how many chips of each pool can be had."""

    folder: Folder

    def write(self, available: dict[str, int]) -> None:
        """Ignores a failure, because the next write of the cache reports the folder."""
        content = "".join(f"{pool} {max(0, n)}\n" for pool, n in available.items()).encode()
        path = self.folder.path / POOL_CHIPS_FILE
        with suppress(OSError):
            if not path.exists() or path.read_bytes() != content:
                self.folder.replace(POOL_CHIPS_FILE, content)


@dataclass(frozen=True)
class ConfigInForce:
    """The config, or the last valid one, which serves for releasing TPUs but not for creating."""

    config: Config
    broken: str = ""  # what is wrong with the present file, if the config is an earlier one


def remember_config(folder: Folder, content: bytes) -> None:
    """Keeps a copy of a valid config, so that a later typo cannot stop releases.

    A failure is ignored here, because the next write of the cache reports the folder.
    """
    with suppress(OSError):
        path = folder.path / LAST_VALID_CONFIG
        if not path.exists() or path.read_bytes() != content:
            folder.replace(LAST_VALID_CONFIG, content, PRIVATE)


def recall_config(state_dirs: Iterable[str]) -> Config | None:
    """Returns the newest of the copies in those folders, as an edit may have moved state_dir."""
    copies = filter(os.path.exists, (Path(folder, LAST_VALID_CONFIG) for folder in state_dirs))
    try:
        newest = max(copies, key=os.path.getmtime, default=None)
        return load_for_releasing(newest) if newest else None
    except (ConfigError, OSError):
        return None
