"""Duties that one process at a time has, such as waiting for the cloud."""

from slurm_tpu.state.claims import Claims
from slurm_tpu.state.folder import StateError

# No slice has these names.
RECONCILER = "following between passes"
WAITER = "following for the programs"
STANDBY = "replacing the waiter"

_SLOTS = 8


class Role:
    """A role has several claims, as a stopped process keeps its own and must not block the next.

    Of the running processes that hold one, the first has the role.
    """

    def __init__(self, claims: Claims, name: str) -> None:
        self._claims = claims
        self._slots = [f"{name} {number}" for number in range(_SLOTS)]
        self._own: str | None = None

    def take(self) -> bool:
        """Whether this process has the role, now or still. Where claims fail, all have it."""
        try:
            if self._own is None:
                return self._take_free_slot()
            ahead = self._slots[: self._slots.index(self._own)]
            if self._claims.take([self._own]) and not self._running(ahead):
                return True
        except StateError:
            return True
        self.release()
        return False

    def taken_by_other(self) -> bool:
        """Whether another process has it, and is running."""
        try:
            return self._running(self._slots)
        except StateError:
            return False

    def release(self) -> None:
        self._claims.release(self._slots)
        self._own = None

    def _take_free_slot(self) -> bool:
        if self._running(self._slots):
            return False
        self._own = next((slot for slot in self._slots if self._claims.take([slot])), None)
        return self._own is None or self.take()

    def _running(self, slots: list[str]) -> bool:
        held = self._claims.holders(slots) if slots else {}
        return bool(held) and held.keys() > self._claims.stopped_holders(held).keys()


def other_process_waits(claims: Claims) -> bool:
    """Whether the reconciler or a program, other than this one, follows the slices in progress."""
    return any(Role(claims, name).taken_by_other() for name in (RECONCILER, WAITER))
