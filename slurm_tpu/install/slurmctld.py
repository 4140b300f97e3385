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
from slurm_tpu.install.journal import Journal, has_unfinished_run
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.identity import Controllers
from slurm_tpu.words import printable

UNIT = "slurmctld.service"
# Seconds for a slurmctld that stays alive to answer. With thousands of slices it takes minutes.
_PATIENCE = 900
_POLL = 0.25
_SEE_LOGS = "`journalctl -u slurmctld` and its own log say why"
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_Handler = Callable[[int, FrameType | None], object] | signal.Handlers


@dataclass(frozen=True)
class Slurmctld:
    """This machine's slurmctld, as it was found."""

    client: SlurmClient
    name: str | None  # among the SlurmctldHosts
    others: tuple[str, ...]
    service: systemd.Service
    ping_error: str | None

    @classmethod
    def find(cls, client: SlurmClient, slurm_conf: Path) -> "Slurmctld":
        controllers = Controllers.read(slurm_conf)
        name = controllers.this_machine()
        others = tuple(each for each in controllers.names if name and each != name)
        return cls(client, name, others, systemd.show(UNIT), _ping_error(client, name))

    @property
    def answered(self) -> bool:
        return self.ping_error is None

    @property
    def is_systemds(self) -> bool:
        """Whether systemd runs it, or is meant to. Any other is the admin's to start and stop."""
        service = self.service
        return service.active or (not self.answered and (service.enabled or service.failed))

    def needs_restart(self, paths: set[Path]) -> bool:
        """Returns whether it is down or hung, or has yet to read an edit of those files."""
        return not self.answered or self.service.predates(paths)

    def refuse_if_silent(self) -> None:
        """Raises Error if it runs but does not answer, unless a killed run may be the cause.

        A typo in slurm.conf looks like this, and a restart would then take the cluster down.
        """
        if self.service.active and not self.answered and not has_unfinished_run():
            raise Error(
                f"nothing was changed, as slurmctld runs but does not answer: {self.ping_error}\n"
                "Fix that first, as it might not come back from a restart. If it is hung, pass "
                "--force."
            )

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
                    _restart()
                    self._await_answer()
                journal.finish()
            except BaseException as failure:
                outcome = self._roll_back(journal, restarted)
                if isinstance(failure, Error):
                    raise Error(f"{failure}\n{outcome}") from None
                if isinstance(failure, KeyboardInterrupt):
                    raise Interrupted(f"interrupted\n{outcome}") from None
                raise

    def _roll_back(self, journal: Journal, restarted: bool) -> str:
        """Puts the files back, and returns a sentence that says how things now stand.

        Only the wait for slurmctld's answer can be interrupted, as by then all is done.
        """
        try:
            with _handling_interrupts(signal.SIG_IGN):
                if failure := _undo(journal):
                    return failure
                if not restarted:
                    return "The files are as they were."
                _restart()
            self._await_answer()
        except Error as error:
            return f"The files are as they were, but SLURMCTLD IS DOWN on those too: {error}."
        except KeyboardInterrupt:
            return "The files are as they were. slurmctld is restarting on them: `scontrol ping`."
        return "The files are as they were, and slurmctld runs on them again."

    def _await_answer(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while error := _ping_error(self.client, self.name):
            if not systemd.show(UNIT).active:
                raise Error(f"slurmctld exited as it started; {_SEE_LOGS}")
            if time.monotonic() > deadline:
                raise Error(f"slurmctld has not answered in {_PATIENCE} s ({error}); {_SEE_LOGS}")
            time.sleep(_POLL)


class Interrupted(Error):
    exit_status = 130


def _restart() -> None:
    try:
        systemd.restart(UNIT)
    except Error as failure:
        raise Error(f"slurmctld did not start: {failure}; {_SEE_LOGS}") from None


def _undo(journal: Journal) -> str | None:
    """Undoes the edits. Returns a sentence that says why, if it cannot."""
    try:
        journal.undo()
    except Error as failure:
        return f"The files could not be put back: {failure}. Copies are in {journal.copies}."
    return None


def _ping_error(client: SlurmClient, name: str | None) -> str | None:
    """Returns Slurm's words unless that controller is up, in control or in standby.

    With no name, any controller will do.
    """
    try:
        said = client.run("scontrol", "ping")
    except SlurmError as error:
        return str(error)
    is_up = (f" at {name} is UP" if name else " is UP") in said
    return None if is_up else f"scontrol says: {printable(said, 200)}"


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
