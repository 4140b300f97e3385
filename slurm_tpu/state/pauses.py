"""Which nodesets an admin has paused: a file each, so that a pause outlasts the cache."""

from dataclasses import dataclass

from slurm_tpu.config.model import Config
from slurm_tpu.state.folder import Folder, StateError

# The nodeset's name follows. The file is one line, for the jobs' owners; the submit guard reads it.
PREFIX = "paused."


@dataclass(frozen=True)
class Pauses:
    folder: Folder

    def read(self, config: Config) -> dict[str, str]:
        """Each paused nodeset's notice. Raises StateError."""
        notices = {}
        for name in (nodeset.name for nodeset in config.nodesets):
            path = self.folder.path / f"{PREFIX}{name}"
            try:
                notices[name] = path.read_text("utf-8", "replace").strip()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise StateError(f"cannot read {path}: {error.strerror}") from error
        return notices

    def begin(self, nodeset: str, notice: str) -> None:
        try:
            self.folder.replace(f"{PREFIX}{nodeset}", f"{notice}\n".encode())
        except OSError as error:
            raise self.folder.error(f"{PREFIX}{nodeset}", error) from error

    def end(self, nodeset: str) -> None:
        try:
            (self.folder.path / f"{PREFIX}{nodeset}").unlink(missing_ok=True)
        except OSError as error:
            raise self.folder.error(f"{PREFIX}{nodeset}", error) from error
