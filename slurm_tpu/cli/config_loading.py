"""Loading the config, or failing that the last valid one, and following its edits."""

from pathlib import Path

from slurm_tpu.cli.folders import shared_folder, written_folder
from slurm_tpu.config.document import ConfigError, read_file
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Config
from slurm_tpu.state.files import ConfigInForce, recall_config, remember_config


class FollowedConfig:
    """Calling it returns the config as it is now, parsed again only when the file has changed.

    A typo must not keep a TPU billed, so the last valid config stands in for a broken one.
    """

    def __init__(self, path: Path, state_dir: str, dry_run: bool = False) -> None:
        """Raises ConfigError if the config is broken, and `state_dir` has no earlier one."""
        self._path = path
        self._dry_run = dry_run
        self._content: bytes | None = None
        self.error: ConfigError | None = None  # why the file cannot be used
        if (config := self._load(state_dir)) is None:
            assert self.error
            raise self.error
        self._config = config

    def __call__(self) -> ConfigInForce:
        self._config = self._load(self._config.state_dir) or self._config
        return ConfigInForce(self._config, summary(self.error) if self.error else "")

    def _load(self, state_dir: str) -> Config | None:
        """Returns the config to use from now on, or None if there is no other than before."""
        try:
            content = self._read_if_changed()
            if content is None:
                return None
            config, self.error = parse_config(content, str(self._path)), None
        except ConfigError as error:
            self.error = error
            return recall_config(filter(None, (state_dir, written_folder(self._path, "state_dir"))))
        if not self._dry_run:
            remember_config(shared_folder(config.state_dir), content)
        return config

    def _read_if_changed(self) -> bytes | None:
        before = self._content
        try:
            self._content = read_file(self._path, "write one with slurm-tpu init, or pass --config")
        except ConfigError:
            self._content = b""
            if before != self._content:
                raise
        return None if self._content == before else self._content


def summary(error: ConfigError) -> str:
    return f"the config is broken: {str(error).splitlines()[0]}; run `slurm-tpu check --offline`"
