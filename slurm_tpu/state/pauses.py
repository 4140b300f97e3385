"""Which nodesets an admin has paused: a file each, so that a pause outlasts the cache."""

from dataclasses import dataclass

from slurm_tpu.config.model import PAUSE_PREFIX, Config
from slurm_tpu.state.folder import Folder, StateError


@dataclass(frozen=True)
class Pauses:
    folder: Folder

    def read(self, config: Config) -> dict[str, str]:
        """Each paused nodeset's notice. Raises StateError."""
        notices = {}
        for name in (nodeset.name for nodeset in config.nodesets):
            path = self.folder.path / f"{PAUSE_PREFIX}{name}"
            try:
                notices[name] = path.read_text("utf-8", "replace").strip()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise StateError(f"cannot read {path}: {error.strerror}") from error
        return notices

    def begin(self, nodeset: str, notice: str) -> None:
        try:
            self.folder.replace(f"{PAUSE_PREFIX}{nodeset}", f"{notice}\n".encode())
        except OSError as error:
            raise self.folder.error(f"{PAUSE_PREFIX}{nodeset}", error) from error

    def end(self, nodeset: str) -> None:
        try:
            (self.folder.path / f"{PAUSE_PREFIX}{nodeset}").unlink(missing_ok=True)
        except OSError as error:
            raise self.folder.error(f"{PAUSE_PREFIX}{nodeset}", error) from error
