"""A small process that starts a new waiter when the last one has been killed or stopped.

It forks before Google's client is imported, and reads only the cache and the claims.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.driver import following
from slurm_tpu.driver.cache_session import CacheSession
from slurm_tpu.driver.loop import EngineSettings
from slurm_tpu.driver.ports import RealRuntime
from slurm_tpu.state import roles
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.claims import WATCH, Claims
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.roles import Role

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.5
_START_UP = 5  # seconds for a new waiter to take its role


class Duty(Enum):
    FIRST_CALLS = auto()
    WAIT = auto()
    NONE = auto()


def stand_by(settings: Callable[[], EngineSettings]) -> Duty:
    """Returns in each process that it forks, and in this one, with what that process is to do."""
    standby = _Standby(settings)
    if not standby.role.take() or not standby.fork():
        return Duty.FIRST_CALLS
    forked_at, replacement = time.monotonic(), 0
    while standby.is_needed():
        if not replacement and time.monotonic() > forked_at + _START_UP and standby.is_unattended():
            log.warning("no process is waiting for the slices in progress, so another one starts")
            forked_at = time.monotonic()
            if not (replacement := standby.fork()):
                return Duty.WAIT
        time.sleep(_LOOK_EVERY)
        with suppress(ChildProcessError):
            ended, _ = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)  # or stopped
            replacement = 0 if ended == replacement else replacement
    return Duty.NONE


class _Standby:
    def __init__(self, settings: Callable[[], EngineSettings]) -> None:
        folder = shared_folder(settings().config.state_dir)
        self._settings = settings
        self._session = CacheSession(Cache(folder), RealRuntime())
        self._claims = Claims(folder)
        self.role = Role(self._claims, roles.STANDBY)
        self._waiter = Role(self._claims, roles.WAITER)

    def fork(self) -> int:
        """The child's id, or 0 in the child, which has none of our claims."""
        if not (child := os.fork()):
            self._claims.close()
        return child

    def is_needed(self) -> bool:
        """Whether to stay. It looks again once it has left its role: a program may have come."""
        if not self._has_work():
            self.role.release()
            return self._has_work() and self.role.take()
        return self.role.take()

    def is_unattended(self) -> bool:
        """Whether something is in progress, or will need a pass, and no process has it in hand."""
        if roles.other_process_waits(self._claims):
            return False
        cached = self._session.read()
        due = following.slices_to_follow(cached, self._settings().config, time.time())
        return bool(due) or self._needs_pass(cached)

    def _has_work(self) -> bool:
        if self._waiter.taken_by_other():
            return True
        cached = self._session.read()
        known = cached, self._settings().config, time.time()
        busy = following.open_requests(*known) or following.slices_to_follow(*known)
        return bool(busy) or self._needs_pass(cached)

    def _needs_pass(self, cached: CacheState) -> bool:
        """Whether a bench, a keep or a warm slice needs a pass, and no process watches for that."""
        with suppress(StateError):
            watched = self._claims.holders([WATCH]) and not self._claims.stopped_holders([WATCH])
            return bool(following.next_pass_due(cached, self._settings().config)) and not watched
        return False
