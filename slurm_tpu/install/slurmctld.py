"""Restarts this machine's slurmctld on edited files, and puts them back if it does not return."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from slurm_tpu.errors import Error
from slurm_tpu.install import systemd
from slurm_tpu.install.edits import Edit
from slurm_tpu.install.journal import Journal
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.identity import Controllers

UNIT = "slurmctld.service"
# Seconds for a slurmctld that stays alive to answer. With thousands of slices it takes minutes.
_PATIENCE = 900
_POLL = 0.25
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_Handler = Callable[[int, FrameType | None], object] | signal.Handlers


@dataclass(frozen=True)
class Slurmctld:
    """This machine's slurmctld, as it was found."""

    client: SlurmClient
    name: str | None  # among the SlurmctldHosts
    others: tuple[str, ...]
    service: systemd.Service
    answered: bool

    @classmethod
    def find(cls, client: SlurmClient, slurm_conf: Path) -> "Slurmctld":
        controllers = Controllers.read(slurm_conf)
        name = controllers.this_machine()
        others = tuple(each for each in controllers.names if name and each != name)
        return cls(client, name, others, systemd.show(UNIT), _answers(client, name))

    @property
    def is_systemds(self) -> bool:
        """Whether systemd runs it, or is meant to. Any other is the admin's to start and stop."""
        service = self.service
        return service.active or (not self.answered and (service.enabled or service.failed))

    def needs_restart(self, paths: set[Path]) -> bool:
        """Returns whether it is down or hung, or has yet to read an edit of those files."""
        return not self.answered or self.service.predates(paths)

    def change(
        self, journal: Journal, edits: Sequence[Edit], verify: Callable[[], None], restart: bool
    ) -> None:
        """Makes the edits, verifies them and restarts. A failure or an interrupt undoes them."""
        if self.answered and not (self.is_systemds and self.service.predates([journal.file])):
            journal.finish()  # it runs on the edits of any run that was killed, and so may jobs
        restarted = self.is_systemds and journal.is_unfinished  # perhaps, by a run that was killed
        with _handling_interrupts(signal.default_int_handler):
            try:
                journal.make(edits)
                verify()
                if restart:
                    restarted = True
                    self._restart()
                journal.finish()
            except BaseException as failure:
                with _handling_interrupts(signal.SIG_IGN):
                    outcome = self._roll_back(journal, restarted)
                if isinstance(failure, Error):
                    raise Error(f"{failure}\n{outcome}") from None
                if isinstance(failure, KeyboardInterrupt):
                    raise Interrupted(f"interrupted\n{outcome}") from None
                raise

    def _roll_back(self, journal: Journal, restarted: bool) -> str:
        """Puts the files back, and returns a sentence that says how things now stand."""
        try:
            journal.undo()
        except Error as failure:
            return f"The files could not be put back: {failure}. Copies are in {journal.copies}."
        if not restarted:
            return "The files are as they were."
        try:
            self._restart()
        except Error:
            return "The files are as they were, but SLURMCTLD IS DOWN, as it fails on those too."
        return "The files are as they were, and slurmctld runs on them again."

    def _restart(self) -> None:
        advice = "`journalctl -u slurmctld` and its own log say why"
        try:
            systemd.restart(UNIT)
        except Error as failure:
            raise Error(f"slurmctld did not start: {failure}; {advice}") from None
        deadline = time.monotonic() + _PATIENCE
        while not _answers(self.client, self.name):
            if not systemd.show(UNIT).active:
                raise Error(f"slurmctld exited as it started; {advice}")
            if time.monotonic() > deadline:
                raise Error(f"slurmctld has not answered in {_PATIENCE} s; {advice}")
            time.sleep(_POLL)


class Interrupted(Error):
    exit_status = 130


def _answers(client: SlurmClient, name: str | None) -> bool:
    """Returns whether that controller is up, in control or in standby. None stands for any."""
    try:
        return (f" at {name} is UP" if name else " is UP") in client.run("scontrol", "ping")
    except SlurmError:
        return False


@contextmanager
def _handling_interrupts(handler: _Handler) -> Iterator[None]:
    """Gives Ctrl-C, a kill and a lost terminal that handler, unless they are ignored."""
    heeded = (each for each in _INTERRUPTS if signal.getsignal(each) is not signal.SIG_IGN)
    before = {each: signal.signal(each, handler) for each in heeded}
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)
