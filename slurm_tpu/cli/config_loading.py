"""Loading the config, or failing that the last valid one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.cli.folders import shared_folder, written_folder
from slurm_tpu.config.document import read_file
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Config
from slurm_tpu.config.problems import ConfigError
from slurm_tpu.driver.loop import EngineSettings
from slurm_tpu.state import lastconfig


@dataclass(frozen=True)
class LoadedConfig:
    config: Config | None
    broken: str = ""  # if so, the config is an earlier one: good for releasing, not for creating


def load_or_recall(path: Path, state_dir: str, dry_run: bool = False) -> LoadedConfig:
    try:
        return LoadedConfig(load_and_remember(path, dry_run))
    except ConfigError as error:
        first = str(error).splitlines()[0]
        broken = f"the config is broken: {first}; run `slurm-tpu check --offline`"
        return LoadedConfig(recall(path, state_dir), broken)


def recall(path: Path, state_dir: str) -> Config | None:
    """Returns the last valid config, from `state_dir` or the one that the broken config names."""
    return lastconfig.recall(filter(None, (state_dir, written_folder(path, "state_dir"))))


def load_and_remember(path: Path, dry_run: bool = False) -> Config:
    content = read_file(path, if_missing="write one with slurm-tpu init, or pass --config")
    config = parse_config(content, str(path))
    if not dry_run:
        lastconfig.remember(shared_folder(config.state_dir), content)
    return config


def following_edits(
    path: Path, config: Config, watching: bool = False, dry_run: bool = False
) -> Callable[[], EngineSettings]:
    """The settings as they are now, parsed again only when the file has changed."""
    seen, settings = None, EngineSettings(config)

    def current() -> EngineSettings:
        nonlocal seen, settings
        if (content := _content(path)) != seen:
            seen, loaded = content, load_or_recall(path, settings.config.state_dir, dry_run)
            settings = EngineSettings(loaded.config or settings.config, loaded.broken, watching)
        return settings

    return current


def _content(path: Path) -> bytes:
    try:
        return read_file(path)
    except ConfigError:
        return b""
