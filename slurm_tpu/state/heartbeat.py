"""When `slurm-tpu reconcile` last finished a pass."""

from dataclasses import dataclass

from slurm_tpu.state.folder import Folder

FILE = "heartbeat"
LATELY = 120


@dataclass(frozen=True)
class Heartbeat:
    folder: Folder

    def beat(self, now: float) -> None:
        try:
            self.folder.replace(FILE, f"{now:.3f}\n".encode())
        except OSError as error:
            raise self.folder.error(FILE, error) from error

    def last(self) -> float | None:
        try:
            return float((self.folder.path / FILE).read_text())
        except (OSError, ValueError):
            return None

    def lately(self, now: float) -> bool:
        last = self.last()
        return last is not None and abs(now - last) < LATELY
